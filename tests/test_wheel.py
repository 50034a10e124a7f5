import subprocess
import sys
import zipfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]


def test_wheel_includes_configs_templates_weights_and_published_results(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=REPOSITORY_ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        for config in REPOSITORY_ROOT.glob("configs/*.toml"):
            assert wheel.read(f"esslocal/configs/{config.name}") == config.read_bytes()
        assert (
            wheel.read("esslocal/data/published.toml")
            == (REPOSITORY_ROOT / "data/published.toml").read_bytes()
        )
        assert sum(name.endswith(".safetensors") for name in wheel.namelist()) == 2
        assert {"esslocal/py.typed", "esslocal/report/templates/page.html"} <= {*wheel.namelist()}
