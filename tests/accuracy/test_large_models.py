"""The models of the ten commonest architectures in benchmarks/census.csv. None has been run with its weights.

A model without a published row needs --moeval-no-reference, or a refresh.
"""

from functools import partial

import pytest

from moeval import GSM8K, MMLU, AccuracySuite, Stack

pytestmark = pytest.mark.nightly
on_80_gb = partial(pytest.mark.gpu.with_args, memory_gb=80, min_sm=90)
on_140_gb = partial(pytest.mark.gpu.with_args, memory_gb=140, min_sm=90)
AS_A_CHAT = GSM8K(
    apply_chat_template=True, fewshot_as_multiturn=True, max_gen_toks=8192, metric="exact_match,flexible-extract"
)


class Large(AccuracySuite):
    __test__ = False
    config = "configs/large.yaml"
    tasks = (MMLU(), GSM8K())

    def __init_subclass__(cls):
        super().__init_subclass__()
        cls.__test__ = True

    def test_as_published(self, gate, request):
        ranks = request.node.get_closest_marker("gpu").kwargs["count"]
        gate.check(Stack(tp_size=ranks), *self.tasks)


@on_80_gb(count=1)
class TestQwen3Instruct(Large):
    model = "Qwen/Qwen3-30B-A3B-Instruct-2507"


@on_80_gb(count=1)
class TestQwen3Thinking(Large):
    model = "Qwen/Qwen3-30B-A3B-Thinking-2507"


@on_80_gb(count=1)
class TestQwen3Coder(Large):
    model = "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8"


@on_140_gb(count=8)
class TestQwen3Large(Large):
    model = "Qwen/Qwen3-235B-A22B"


@on_80_gb(count=8)
class TestQwen3LargeInstruct(Large):
    model = "Qwen/Qwen3-235B-A22B-Instruct-2507-FP8"


@on_140_gb(count=8)
class TestDeepSeekV3(Large):
    model = "deepseek-ai/DeepSeek-V3-0324"


@on_140_gb(count=8)
class TestDeepSeekR1(Large):
    model = "deepseek-ai/DeepSeek-R1"


@on_140_gb(count=8)
class TestDeepSeekR1Update(Large):
    model = "deepseek-ai/DeepSeek-R1-0528"


@on_80_gb(count=1)
class TestGptOss20B(Large):
    model = "openai/gpt-oss-20b"
    tasks = (AS_A_CHAT,)


@on_140_gb(count=1)
class TestGptOss120B(Large):
    model = "openai/gpt-oss-120b"
    tasks = (AS_A_CHAT,)


@on_80_gb(count=1)
class TestNemotronNano(Large):
    model = "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"


@on_80_gb(count=1)
class TestNemotronNanoFp8(Large):
    model = "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8"


@on_80_gb(count=4)
class TestNemotronSuper(Large):
    model = "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8"


@on_140_gb(count=8)
class TestNemotronUltra(Large):
    model = "nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-NVFP4"


@on_80_gb(count=1)
class TestNemotronLightning(Large):
    model = "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16"


@on_80_gb(count=1)
class TestNemotronOmni(Large):
    model = "nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16"


@on_140_gb(count=1)
class TestQwen35(Large):
    model = "Qwen/Qwen3.5-35B-A3B"


@on_140_gb(count=1)
class TestQwen36(Large):
    model = "Qwen/Qwen3.6-35B-A3B"


@on_140_gb(count=4)
class TestQwen35Large(Large):
    model = "nvidia/Qwen3.5-397B-A17B-NVFP4"
    tasks = (MMLU(),)


@on_140_gb(count=8)
class TestDeepSeekV32Exp(Large):
    model = "deepseek-ai/DeepSeek-V3.2-Exp"


@on_140_gb(count=8)
class TestDeepSeekV32(Large):
    model = "deepseek-ai/DeepSeek-V3.2"


@on_140_gb(count=8)
class TestMiniMaxM3(Large):
    model = "MiniMaxAI/MiniMax-M3"


@on_140_gb(count=8)
class TestMiniMaxM3Mxfp8(Large):
    model = "MiniMaxAI/MiniMax-M3-MXFP8"


@on_140_gb(count=8)
class TestMiniMaxM31Flash(Large):
    model = "MiniMaxAI/MiniMax-M3.1-Flash"


@on_140_gb(count=4)
class TestDeepSeekV4Flash(Large):
    model = "deepseek-ai/DeepSeek-V4-Flash"


@on_140_gb(count=4)
class TestDeepSeekV4FlashBase(Large):
    model = "deepseek-ai/DeepSeek-V4-Flash-Base"
    tasks = (GSM8K(),)


@on_140_gb(count=4)
class TestDeepSeekV4FlashDSpark(Large):
    model = "deepseek-ai/DeepSeek-V4-Flash-DSpark"  # without its drafter, which the stack lacks
    tasks = (GSM8K(),)


@on_140_gb(count=8)
class TestDeepSeekV4Pro(Large):
    model = "deepseek-ai/DeepSeek-V4-Pro"


@on_140_gb(count=1)
class TestLagunaXS2(Large):
    model = "poolside/Laguna-XS.2"


@on_140_gb(count=1)
class TestLagunaXS21(Large):
    model = "poolside/Laguna-XS-2.1"


@on_80_gb(count=8)
class TestLlama4Scout(Large):
    model = "meta-llama/Llama-4-Scout-17B-16E-Instruct"
    tasks = (GSM8K(),)


@on_140_gb(count=8)
class TestLlama4Maverick(Large):
    model = "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8"
