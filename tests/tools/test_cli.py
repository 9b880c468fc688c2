import re
import subprocess
import sys

import pytest

from mxtensor.tools.cli import text
from mxtensor.tools.cli.main import main


def test_the_demo_trains_both_and_reports(capsys, tmp_path):
    path = tmp_path / "[bold]x:smile:.txt"
    path.write_bytes("déjà vu, again and again\r\n".encode("utf-16") * 100)
    main(["demo", "--device", "cpu", "--steps", "10", "--text", str(path)])
    output = capsys.readouterr().out
    rows = re.findall(r"(bf16|mxfp8) +(\d\.\d+) +[\d,]+ +[\d.]+ MiB +(\w+)", output)
    assert [(name, backend) for name, _, backend in rows] == [
        ("bf16", "torch"),
        ("mxfp8", "emulated"),
    ]
    assert float(rows[1][1]) == pytest.approx(float(rows[0][1]), abs=0.05)
    assert float(rows[1][1]) < 3
    assert path.name in output.replace("\n", "")


@pytest.mark.exhaustive
def test_the_demo_runs_sharded_under_torchrun(device):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    demo = ["--local-addr=127.0.0.1", "-m", "mxtensor", "demo", "--steps", "6", "--device", device]
    done = subprocess.run([*launcher, *demo], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert " ".join(done.stdout.split()).count("sharded over 2 ranks") == 1
    plain, converted = map(float, re.findall(r"(?:bf16|mxfp8) +(\d+\.\d+) ", done.stdout))
    assert converted == pytest.approx(plain, rel=0.05)
    assert converted < 4


def test_info_lists_the_device_and_each_recipes_backend(capsys, pretend):
    pretend((9, 0))
    main(["info", "--device", "cpu"])
    output = capsys.readouterr().out
    assert "card (sm_90)" in output
    assert re.search(r"mxfp8 +cublas, folded", output)
    assert re.search(r"mxfp8_exact +emulated +cuBLAS has block scales", output)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "No such file"),
        (".", "Is a directory"),
        ("short", "too short"),
        ("long", "limit"),
    ],
)
def test_an_unusable_text_file_gets_one_line(tmp_path, name, message):
    (tmp_path / "short").write_text("tiny")
    with (tmp_path / "long").open("wb") as file:
        file.truncate(text.MAX_BYTES + 1)
    with pytest.raises(SystemExit, match=f"^mxtensor: [^\n]*{message}[^\n]*$"):
        main(["demo", "--text", str(tmp_path / name)])


def test_a_missing_model_folder_is_named(tmp_path):
    with pytest.raises(SystemExit, match="absent' is not a folder"):
        main(["audit", str(tmp_path / "absent")])


@pytest.mark.parametrize(
    "arguments",
    [[], ["demo", "--recipe", "fp3"], ["demo", "--steps", "0"], ["selftest", "--import=./a.py"]],
)
def test_bad_arguments_get_one_line(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert re.fullmatch("mxtensor: .*\n", capsys.readouterr().err)
