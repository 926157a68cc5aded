import psutil
import pytest

from rl4text.support import main_memory

V2 = "0::/job/step", "job", "memory.max", "memory.current", "anon 500\nactive_file 200\ninactive_file 100\n"
V1 = (
    "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/",
    "memory",  # A container sees only its own group, as the root.
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "active_file 1\ninactive_file 1\ntotal_active_file 200\ntotal_inactive_file 100\n",
)


@pytest.mark.parametrize(("layout", "limit", "expected"), [(V2, 1000, 500), (V1, 1000, 500), (V2, "max", 9000)])
def test_a_limit_on_a_control_group_counts_without_its_page_cache(tmp_path, monkeypatch, layout, limit, expected):
    membership, folder, limit_file, usage_file, statistics = layout
    (group := tmp_path / folder).mkdir()
    for name, text in (limit_file, f"{limit}\n"), (usage_file, "800\n"), ("memory.stat", statistics):
        (group / name).write_text(text)
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(main_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(main_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda found=psutil.virtual_memory: found()._replace(available=9000))
    assert main_memory.available_bytes() == expected
