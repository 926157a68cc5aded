"""Tiny random vision-language models, with the tokenizer of a few words."""

import copy

from tests import tiny

TEMPLATE = (
    "{% for m in messages %}{{ m.role }} : {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> {% endfor %}assistant :"
)
TEXT = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None, "eos_token_id": 0, "bos_token_id": 0}


def picture(colour, size=(16, 16)):
    from PIL import Image

    return Image.new("RGB", size, colour)


def noise(seed, size=(16, 16)):
    import numpy as np
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8))


def smolvlm():
    """The model and its processor. An image is 4 tokens, and 3 around them."""
    import torch
    import transformers as hf

    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>", "<mark>", "<global-img>"]})
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": False}
    processor = hf.Idefics3Processor(hf.Idefics3ImageProcessorPil(**sizes), tokenizer, 4, chat_template=TEMPLATE)
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Idefics3Config(
        text_config={"model_type": "llama", **TEXT},
        vision_config={**vision, "image_size": 16, "patch_size": 4},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    return hf.AutoModelForImageTextToText.from_config(config).eval(), processor


def qwen():
    """It numbers an image's tokens by row and column, and has more of them for a larger image."""
    import torch
    import transformers as hf

    tokenizer = copy.deepcopy(tiny.tokenizer())
    marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    tokenizer.chat_template = TEMPLATE.replace("<image>", "".join(marks))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>", "<mark>", *marks, "<|video_pad|>"]})
    start, image, end = tokenizer.convert_tokens_to_ids(marks)

    class WithoutVideo(hf.Qwen2VLProcessor):
        """The video processor needs torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            return type(argument)

    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    processor = WithoutVideo(images, tokenizer, None, chat_template=tokenizer.chat_template)
    config = hf.Qwen2VLConfig(
        text_config={**TEXT, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10}},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4},
        image_token_id=image,
        video_token_id=end + 1,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(0)
    return hf.AutoModelForImageTextToText.from_config(config).eval(), processor


def plain_logp(net, processor, chat, images, tokens):
    """By the processor's own template and the model's own forward pass, on this row alone."""
    import torch

    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = dict(
        processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    )
    start = inputs["input_ids"].shape[1] - 1
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]], dtype=torch.long)], 1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(tokens) - 1))
    return net(**inputs).logits[0, start:].log_softmax(-1)[range(len(tokens)), list(tokens)]
