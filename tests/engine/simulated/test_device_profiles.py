import pytest

from kvcore.engine import ProfileError
from kvcore.engine.simulated import Device, load_device
from kvcore.engine.simulated.device import device_names

PROFILE = "memory_gib = 24  # café\nbandwidth_gb_per_s = 1_000\ntflops = 165.2\n"


def test_the_built_in_devices():
    devices = map(load_device, device_names())
    assert [(d.name, d.memory_gib, d.bandwidth_gb_per_s, d.tflops) for d in devices] == [
        ("a100", 80, 2039, 312),
        ("h100 + amma", 80, 3350, 989),
        ("attacc", 48, 3352, 312),
        ("b200", 180, 8000, 2250),
        ("h100", 80, 3350, 989),
        ("h200", 141, 4800, 989),
        ("tokenstack", 60, 2560, 312),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_users_profile_however_it_was_saved(tmp_path, encoding, line_end):
    path = tmp_path / "mine.toml"
    path.write_bytes(PROFILE.replace("\n", line_end).encode(encoding))
    expected = Device(name="mine", memory_gib=24, bandwidth_gb_per_s=1000, tflops=165.2)
    assert load_device(path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tflops = 1", "add memory_gib and bandwidth_gb_per_s"),
        ("memory_gib: 80", r"is not TOML \(.*line 1"),
        ("[device]\n" + PROFILE, r"remove the line \[device\]"),
        ('["a\\n\\u001b"]', r"remove the line \[a\\n\\x1b\]$"),
        (PROFILE.replace("gib", "gb"), r"unknown key 'memory_gb' \(did you mean memory_gib\?\)"),
        (PROFILE.replace("24", '"24 GB"'), "memory_gib is '24 GB' but must be a plain number"),
        (PROFILE.replace("165.2", "165e12"), "tflops is 165000000000000.0 but"),
        (PROFILE.replace("165.2", "0"), "tflops is 0 but"),
        (PROFILE.replace("165.2", "nan"), "tflops is nan but"),
        (PROFILE.replace("165.2", "true"), "tflops is true but"),
        (PROFILE + "memory_share = 90", "memory_share is 90 but .* to 1$"),
        (PROFILE + "disk_read_gb_per_s = 0", "disk_read_gb_per_s is 0 but"),
        (PROFILE + "devices = 1.5", "devices is 1.5 but must be a whole number"),
        (PROFILE + "devices = 2", "2 devices need link_gb_per_s"),
        (PROFILE + "name = 4090", "name is 4090 but must be text"),
    ],
)
def test_a_bad_profile_is_named_with_its_fault(tmp_path, text, message):
    path = tmp_path / "mine.toml"
    path.write_text(text, "utf-8")
    with pytest.raises(ProfileError, match=message) as caught:
        load_device(path)
    assert str(caught.value).startswith(f"{path}: ")
