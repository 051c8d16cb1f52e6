"""The CPU's fast path, and the check of Paddle's version."""

import ctypes
import re
import subprocess
import sys

import paddle
import pytest

import paddle_pp_passes as pp
from paddle_pp_passes.errors import SetupError
from paddle_pp_passes.paddle_internals import gloo_timeout, names, prompt_frees
from paddle_pp_passes.runtime import paddle_trial
from paddle_pp_passes.runtime.launch import tuning
from paddle_pp_passes.runtime.paddle_version import check_version
from tests.support.commands import ROOT

AVX2 = "avx2 fma bmi2"
AVX512 = f"{AVX2} avx512f avx512cd avx512bw avx512dq avx512vl"


@pytest.mark.parametrize(
    ("vendor", "flags", "path"),
    [
        ("AuthenticAMD", AVX512, "7"),
        ("AuthenticAMD", f"{AVX2} avx512f", "5"),
        ("AuthenticAMD", "sse2 avx", None),
        ("GenuineIntel", AVX512, None),
    ],
)
def test_mkl_gets_only_instructions_that_the_processor_has(vendor, flags, path):
    assert tuning.mkl_code_path(f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n") == path


@pytest.mark.parametrize(("ranks", "threads"), [(1, "8"), (3, "2"), (16, "1")])
def test_ranks_share_the_cores(monkeypatch, ranks, threads):
    monkeypatch.setattr(tuning, "usable_cores", lambda: 8)
    assert tuning.rank_environment(ranks, {})["OMP_NUM_THREADS"] == threads


def test_the_users_settings_win():
    ours = tuning.rank_environment(1, {})
    assert "MALLOC_MMAP_THRESHOLD_" in ours
    assert tuning.rank_environment(1, dict.fromkeys(ours, "3")) == {}
    indirect = {"MKL_NUM_THREADS": "3", "MKL_CBWR": "AVX2", "GLIBC_TUNABLES": "glibc.malloc.x=1"}
    assert tuning.rank_environment(1, indirect) == {
        "KMP_BLOCKTIME": "0",
        "OMP_NUM_THREADS": "3",
    }


@pytest.mark.parametrize(
    ("setup", "seen"), [("", "None"), ("import os; os.environ['OMP_NUM_THREADS'] = '1'", "1")]
)
def test_the_thread_count_that_paddles_import_writes_is_not_the_users(setup, seen, monkeypatch):
    for name in ("OMP_NUM_THREADS", "CUSTOM_DEVICE_ROOT"):
        monkeypatch.delenv(name, raising=False)
    script = (
        f"{setup}\nimport paddle\n"
        "from paddle_pp_passes.runtime.launch.tuning import user_environment\n"
        "print(user_environment().get('OMP_NUM_THREADS'))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, timeout=120)
    assert output.decode().strip() == seen


def test_a_paddle_before_3_3_is_refused():
    for version in ("3.3.0", "3.3.10", "0.0.0"):
        check_version(version)
    for version in ("2.6.2", "3.2.2", "3.0.0b1"):
        with pytest.raises(SetupError, match=f"{version} is too old; install"):
            check_version(version)


def test_a_newer_paddle_draws_a_warning():
    with pytest.warns(UserWarning, match="3.10.1 is newer"):
        check_version("3.10.1")


def test_the_checked_release_has_every_name_that_the_package_uses():
    """If this fails for a name that is not Paddle's, other releases would be refused for it."""
    missing = names.missing_names(names.sources(with_cuda=True))
    only_with_cuda = {"paddle.base.core.CommContextManager.create_nccl_comm_context"}
    assert missing.keys() == (set() if paddle.is_compiled_with_cuda() else only_with_cuda)


@pytest.mark.filterwarnings("ignore:PaddlePaddle 3.4.0 is newer")
def test_another_release_is_refused_for_the_names_that_it_lacks(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "3.4.0")
    monkeypatch.delattr(paddle._C_ops, "_run_python_op")
    monkeypatch.delattr(paddle.base.core._Scope, "_kids")
    monkeypatch.delattr(paddle.pir.Operation, "set_execution_stream")
    with pytest.raises(SetupError, match=r"3\.4\.0 lacks") as raised:
        pp.Pipeline(None, None, [])
    assert set(re.findall(r"([\w.]+) \(\w+\.py:\d+\)", str(raised.value))) == {
        "paddle._C_ops._run_python_op",
        "_kids",
        "paddle.base.libpaddle.pir.Operation.set_execution_stream",
    }


ANOTHER_RELEASE = """
import paddle
paddle.__version__ = "3.4.1"
step = paddle.optimizer.AdamW.step
paddle.optimizer.AdamW.step = lambda self: (step(self), step(self))
"""


@pytest.mark.filterwarnings("ignore:PaddlePaddle 3.4.1 is newer")
def test_a_release_that_trains_otherwise_is_refused_after_a_trial(monkeypatch, tmp_path):
    """It gets as far as the second step, without the patches to the binary."""
    (tmp_path / "sitecustomize.py").write_text(ANOTHER_RELEASE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(paddle, "__version__", "3.4.1")
    monkeypatch.setattr(paddle_trial, "problem", paddle_trial.problem.__wrapped__)
    with pytest.raises(SetupError, match=r"3\.4\.1 fails a trial .* the loss of step 2 is"):
        pp.Pipeline(None, None, [])


def test_paddles_binary_is_patched_only_in_the_releases_that_were_checked(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "3.3.9")
    monkeypatch.setattr(ctypes, "CDLL", None)
    with pytest.warns(UserWarning, match="frees lag.*this is 3.3.9"):
        assert prompt_frees._method.__wrapped__() is None
    assert not gloo_timeout.lift_timeout(0)
