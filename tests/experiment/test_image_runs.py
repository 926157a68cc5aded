"""Experiments whose data has images."""

import io
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

import rl4text
from rl4text.data.encoding.images import in_cell, open_images
from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings
from tests import tiny_vision
from tests.experiment.test_examples import ROOT
from tests.tiny_vision import noise

GROUPS = ["algorithm.id=grpo", "algorithm.group_size=4", "env.max_prompt_length=24"]


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    for part in tiny_vision.smolvlm():
        part.save_pretrained(folder)
    return str(folder)


def png(image):
    image.save(data := io.BytesIO(), "png")
    return data.getvalue()


def tinted(seed):
    """Noise that leans to red or to blue, and the word for that."""
    pixels = np.random.default_rng(seed).integers(128, size=(16, 16, 3), dtype=np.uint8)
    pixels[..., 2 * (seed % 2)] += 127
    return rl4text.Sample("a", ["good", "bad"][seed % 2], images=[Image.fromarray(pixels)])


@pytest.mark.slow
def test_a_tiny_model_learns_what_only_the_image_can_tell(vision_folder, project):
    rl4text.train(
        model={"name": vision_folder, "precision": "float32"},
        data={"train": [tinted(seed) for seed in range(64)], "eval": [tinted(seed) for seed in range(64, 128)]},
        rewards=[lambda completion, ground_truth: completion.strip() == ground_truth],
        env={"n_envs": 128, "n_workers": 0, "max_prompt_length": 16, "max_episode_length": 1},
        algorithm={"id": "grpo", "group_size": 16, "learning_rate": 2e-3},
        run={"iterations": 40, "eval_every": 0, "save_every": 0, "output": project.out, "tensorboard": False},
    )
    history = project.read("metrics.jsonl")
    # Every prompt is the same, so a blind model is right half of the time at best.
    assert history[0]["eval/reward"] < 0.2 and history[-1]["eval/reward"] > 0.9


def test_paths_bytes_and_pil_images_give_one_run(vision_folder, project):
    images = [noise(seed) for seed in range(4)]
    for number, image in enumerate(images):
        image.save(project.folder / f"{number}.png")
    (project.folder / "paths.csv").write_text("Prompt;Image\n" + "".join(f"a;{n}.png\n" for n in range(4)))
    rows = [{"prompt": [{"role": "user", "content": "<image>a"}], "images": [{"bytes": png(i)}]} for i in images]
    datasets.Dataset.from_list(rows).to_parquet(project.folder / "verl.parquet")
    datasets.Dataset.from_dict({"prompt": ["a"] * 4, "image": images}).save_to_disk(project.folder / "set")
    runs = []
    for number, source in enumerate(["{}/paths.csv", "{}/verl.parquet", "hf:{}/set"]):
        keys = [f"data.train={source.format(project.folder)}", "data.ground_truth=null", "data.eval=null"]
        project.train(
            f"model={vision_folder}", *GROUPS, *keys, "run.iterations=2", f"run.output={project.out}/{number}"
        )
        runs.append([(line["reward/mean"], line["entropy"]) for line in project.read(f"{number}/metrics.jsonl")])
    assert runs[0] == runs[1] == runs[2]


def test_a_run_resumes_on_moved_images_and_knows_other_ones(vision_folder, project):
    (project.folder / "old").mkdir()
    for number in range(3):
        noise(number).save(project.folder / "old" / f"{number}.png")

    def train(folder, first, *more):
        project.write_rows([{"prompt": "a", "answer": "b", "images": [f"{folder}/{n}.png"]} for n in (first, 2)])
        return project.run("train", project.config, f"model={vision_folder}", *GROUPS, "data.eval=null", *more)

    assert train("old", 0, "run.iterations=1")[0] == 0
    shutil.move(project.folder / "old", project.folder / "new")
    assert "other samples" in train("new", 1, "--resume", "run.iterations=2")[2]
    assert train("new", 0, "--resume", "run.iterations=2")[0] == 0


def test_bad_images_are_found_before_training(vision_folder, project):
    noise(0).save(project.folder / "0.png")
    project.write_rows([{"prompt": "a", "answer": "b", "image": f"{n // 99}.png", "id": f"q{n}"} for n in range(100)])
    status, _, errors = project.run("train", project.config, f"model={vision_folder}", *GROUPS)
    assert status == 2 and "Image 1 of sample q99 cannot be read" in errors and not project.out.exists()
    status, _, errors = project.run("train", project.config)
    assert status == 2 and "Sample q0 has images" in errors and "data.images to false" in errors
    project.train("data.images=false", "run.iterations=1")


@pytest.mark.parametrize("content", ["<image> a", [{"type": "image", "image": "0.png"}, {"type": "text", "text": "a"}]])
def test_a_prompt_that_places_an_image_it_lacks_is_refused(content, vision_folder, project):
    project.write_rows([{"prompt": [{"role": "user", "content": content}], "answer": "b", "id": "q"}])
    status, _, errors = project.run("train", project.config, f"model={vision_folder}", *GROUPS)
    assert status == 2 and "sample q has 1 image placeholders, but 0" in errors


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        *((cell, ["pics/a.png"]) for cell in (" pics/a.png ", "pics\\a.png", {"path": "pics/a.png", "bytes": None})),
        *((cell, ["a.png", "b.png"]) for cell in ('["a.png", "b.png"]', "['a.png', 'b.png']")),
        *((cell, []) for cell in (" ", "[]", float("nan"), None)),
        ("[1] a.png", ["[1] a.png"]),
    ],
)
def test_paths_are_read_as_they_are_saved(cell, names, tmp_path):
    paths = [str(tmp_path / name) for name in names]
    assert in_cell(cell, str(tmp_path)) == ([{"path": path} for path in paths] if isinstance(cell, dict) else paths)


def test_a_16_bit_image_keeps_its_greys():
    scan = png(Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)))
    [opened] = open_images(rl4text.Sample("a", images=scan))
    assert np.asarray(opened)[0, :, 0].tolist() == [0, 128, 255]


def test_rows_with_one_prompt_and_other_images_are_not_merged():
    rows = [
        {"prompt": "a", "answer": answer, "photo": png(noise(seed))} for seed, answer in [(0, "x"), (1, "y"), (0, "z")]
    ]
    settings = DataSettings(train=rows, images="photo", ground_truth="answer", merge_references=True)
    assert [sample.references for sample in load_data(settings).train] == [["x", "z"], ["y"]]


def test_the_recipe_for_images_trains(vision_folder, project):
    rows = {"problem": ["<image>a"] * 2, "answer": ["3"] * 2, "images": [[noise(0)], [noise(1)]]}
    datasets.Dataset.from_dict(rows).to_parquet(file := project.folder / "geometry.parquet")
    keys = [f"model.name={vision_folder}", f"data.train={file}", f"data.eval={file}", f"run.output={project.out}"]
    small = ["env.n_envs=8", "env.n_workers=0", "env.max_episode_length=5", "run.epochs=0.5", "eval.allow_trained=true"]
    status, _, errors = project.run("train", ROOT / "configs/image-questions.yaml", *keys, *small)
    assert status == 0, errors
    last = project.read("metrics.jsonl")[-1]
    assert (last["rewards/accuracy"], last["rewards/format"], last["filter/kept"], last["eval/failed"]) == (0, 0, 0, 0)
