"""Real vLLM."""

import pytest
import torch

from stages.generate import vllm_engine
from stages.generate.vllm_engine import VllmEngine
from tests.support import plain
from tests.support.project import policy_folder, rows
from tests.test_generate import EngineContract
from tests.test_lora import AdapterContract

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
def _one_small_engine_at_a_time(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    engines, start = [], VllmEngine.start

    def start_alone(engine, *arguments):
        for other in engines:
            other.close()
        engines.append(engine)
        start(engine, *arguments)

    monkeypatch.setattr(VllmEngine, "start", start_alone)
    yield
    for engine in engines:
        engine.close()
    torch.set_num_threads(1)


class TestVllmEngine(EngineContract, AdapterContract):
    engine, engine_class = "vllm", VllmEngine


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU build keeps a packed copy of the head")
def test_the_probe_catches_a_stale_tied_head(project, monkeypatch):
    monkeypatch.setattr(vllm_engine, "_refresh_tied_head", lambda model: None)
    plan = project.run("generate.engine=vllm", "iterations=2")
    assert "differ from the trainer's" in plan.done["generate/1"].warnings["swap"]
    assert plain.largest_gap(plain.load(policy_folder(plan, 1)), rows(plan, "rollouts", 1)) < 1e-4


def test_the_memory_share_reaches_vllm_on_a_gpu(model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert VllmEngine(model, torch.bfloat16, 0.45, False).arguments["gpu_memory_utilization"] == 0.45
