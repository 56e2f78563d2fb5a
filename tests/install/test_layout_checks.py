"""scripts/check-layers and check-calls, on a small tree that breaks one rule at a time."""

import shutil
import subprocess

import pytest

from harness.server import ROOT

CLEAN = {
    "CMakeLists.txt": "set(core_base\n  log.c)\n",
    "src/base/log.c": "#include <stdio.h>\n",
    "src/base/json.h": "#include <json.h>\n",
    "src/model/shape.c": "#include <math.h>\n",
    "src/backend/backend.h": "",
    "src/backend/cuda/gpu.h": "#include <cuda_runtime_api.h>\n",
    "src/engine/job.c": '#include "engine/job.h"\n#include "store/store.h"\n',
    "src/api/http.c": '#include "engine/engine.h"\n#include <microhttpd.h>\n',
}


def check(script, root, files):
    shutil.copytree(ROOT / "scripts", root / "scripts", dirs_exist_ok=True)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([root / "scripts" / script], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "include", "complaint"),
    [
        ("src/engine/job.c", '"api/http.h"', "a later folder"),
        ("src/engine/job.c", '"../api/http.h"', "a later folder"),
        ("src/engine/job.c", '"job.h"', "names its folder"),
        ("src/engine/job.c", '"store/index.h"', "Outside store/"),
        ("src/engine/job.c", '"backend/cpu/cpu.h"', "Outside backend/"),
        ("src/api/http.c", '"engine/job.h"', "Outside engine/"),
        ("src/base/log.c", "<zlib.h>", "nothing but libc"),
        ("src/model/shape.c", '"base/json.h"', "nothing but libc"),
        ("src/misc/util.c", "<stdio.h>", "needs a place"),
    ],
)
def test_a_wrong_include_is_named(name, include, complaint, tmp_path):
    assert check("check-layers", tmp_path, CLEAN).returncode == 0
    done = check("check-layers", tmp_path, {name: f"#include {include}\n"})
    assert done.returncode == 1 and complaint in done.stderr


def test_a_circle_of_calls_and_a_call_out_of_the_core_are_named(tmp_path):
    def add(library, name, callee):
        source = tmp_path / "src" / f"{name}.c"
        target = tmp_path / "build/CMakeFiles" / f"{library}.dir" / "src" / f"{name}.c.o"
        for path in (source, target):
            path.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(f"void {callee}(void);\nvoid {name}(void) {{ {callee}(); }}\n")
        subprocess.run(["cc", "-c", source, "-o", target], check=True)
        return check("check-calls", tmp_path, {})

    add("qwarm_server", "a", "b")
    assert add("qwarm_server", "b", "c").returncode == 0
    circle = add("qwarm_server", "c", "a")
    assert circle.returncode == 1 and circle.stderr.count("circle of calls") == 3
    (tmp_path / "src/c.c").unlink()
    leak = add("qwarm_core", "d", "a")
    assert leak.returncode == 1
    assert leak.stderr == "call out of the core library: src/d.c -> src/a.c for a\n"
