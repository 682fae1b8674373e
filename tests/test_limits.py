"""Past each documented limit the refusal comes within a small allowance of memory and of processor time."""

import json
import struct
import sys
import zlib

import pytest
from PIL import Image

import frism_jax
from conversion.errors import InputError
from frism_jax.data.images import Picture
from frism_jax.recipes import read_recipe
from tests.helpers.cli import in_a_process

CAPPED = """
import json, pathlib, resource, sys, psutil
from conversion.errors import InputError
from conversion.files import read_json as config
from conversion.tensor_file import TensorFile as weights
from frism_jax.data.images import Picture
from frism_jax.data.readers import read_examples
from frism_jax.recipes import read_recipe as recipe

image, data = lambda path: Picture(path).open(), lambda path: read_examples(str(path), 1)
own = psutil.Process()
resource.setrlimit(resource.RLIMIT_AS, (own.memory_info().vms + 2 * 10**8,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(own.cpu_times())) + 20,) * 2)
for reader, path in json.loads(sys.argv[1]):
    try:
        print("read", globals()[reader](pathlib.Path(path)))
    except InputError as error:
        print(error)
"""


def png(side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0)) + chunk(b"IDAT")


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30))
CASES = [
    ("image", png(13_300), 0, "over 175,000,000 pixels"),
    ("image", png(90_000), 0, "over 175,000,000 pixels"),
    ("image", png(1), 2 * 10**9, "limit of 1 GB"),
    ("weights", (10**9).to_bytes(8, "little"), 2 * 10**9, "limit of 100 MB"),
    ("weights", (10**5).to_bytes(8, "little") + b"[" * 10**5, 0, "damaged"),
    ("config", b"{}", 10**9, "limit of 256 MB"),
    ("config", b'{"a":' * 65 + b"1" + b"}" * 65, 0, "64 levels"),
    ("config", b"[" * 10**6, 0, "64 levels"),
    ("recipe", ALIASES.encode(), 0, "over 100,000 entries"),
    ("recipe", b"a: " + b"[" * 10**5, 0, "64 levels"),
    ("recipe", b"a: &a [*a]", 0, "Correct the YAML"),
    ("recipe", b"a: b", 10**9, "limit of 0.25 MB"),
    ("data", b"[" * 10**6, 0, "64 levels"),
    ("data", b"{}", 5 * 10**9, "limit of 4000 MB"),
    ("data", b'{"question": "' + b"a" * 3 * 10**6 + b'"}', 0, "over 2,000,000 characters"),
]
"""The reader, the file's start, its length if a hole follows, and the message."""


@pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's.")
def test_past_a_limit(tmp_path):
    for number, (_, content, length, _) in enumerate(CASES):
        with (tmp_path / str(number)).open("wb") as file:
            file.write(content)
            file.truncate(length or None)
    jobs = [(case[0], str(tmp_path / str(number))) for number, case in enumerate(CASES)]
    for case, line in zip(CASES, in_a_process(CAPPED, json.dumps(jobs)).stdout.splitlines(), strict=True):
        assert case[-1] in line and str(tmp_path) in line


def test_aliases_within_the_limit_are_read(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("stages:\n- &a {steps: 1, seed: 2}\n- {<<: *a, steps: 3}", "utf-16")
    assert read_recipe(path) == {"stages": [{"steps": "1", "seed": "2"}, {"steps": "3", "seed": "2"}]}


def test_postscript_is_not_run(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png", "EPS")
    with pytest.raises(InputError, match="PostScript"):
        Picture(tmp_path / "a.png").open()


def test_prompts_beyond_the_models_length_are_counted_and_never_cut(keys, models, tmp_path):
    for index in range(9):
        Image.new("RGB", (9, 9), (index, 0, 0)).save(tmp_path / f"{index}.png")
    rows = [{"image": f"{n}.png", "question": "a" * (1100 if n in (2, 5) else 9), "answer": "b"} for n in range(9)]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    with pytest.raises(InputError, match=r"item 3: the prompt has 11\d\d tokens.*2 of 9 prompts"):
        frism_jax.eval(models.vlm, data=data, split_images=False)
    own = {"data": data, "describe": 0, "held_out": 0.4, "max_length": 200, "method": "task_arithmetic", "scale": 0.1}
    result = frism_jax.merge(out=tmp_path / "out", **models._asdict(), split_images=False, max_new_tokens=2, **own)
    assert any("prompts have over 198 tokens" in warning for warning in result["warnings"])
