"""What the fusion passes leave in a GPU's program, and what they say of it. Needs no GPU."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from paddle_pp_passes.analysis.memory import estimate_memory
from paddle_pp_passes.analysis.patterns.outcomes import outcomes_of
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.traits.work import work_of
from paddle_pp_passes.ir.unit import Fact
from paddle_pp_passes.models.llama import Llama, LlamaConfig
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes.manager import split_at
from paddle_pp_passes.passes.partition.forward_ops import ForwardOps
from paddle_pp_passes.report.fusions import fusion_lines
from paddle_pp_passes.schedule import Kind
from tests.support import attention
from tests.support.attention import attention_problem, heads_first, mixed, scores_of
from tests.support.llama import llama_problem
from tests.support.problems import MLP, vectors
from tests.support.reference import Problem, sgd

HALF = {"device": "gpu", "mix_precision": {"dtype": "bfloat16"}}
LLAMA = llama_problem(1, head_dim=8).fixed()


def before(fact, problem, **options):
    """The unit as it is before the pass that provides `fact`."""
    model = problem.model()
    compiler = Compiler(model, sgd(model), problem.input_spec(), PipelineOptions(**options))
    return compiler.run(split_at(compiler.passes, fact)[0])


def work_in(unit, layer=""):
    found = (op for op in ops.ops_of(unit.program) if labels.is_within(labels.layer(op), layer))
    return [op for op in found if not ops.is_source(op)]


def names(found):
    return [ops.short_name(op) for op in found]


def named(unit, name):
    return [op for op in work_in(unit) if ops.short_name(op) == name]


def test_a_llama_layer_after_fusing_its_forward():
    unit = before(Fact.GRADIENTS, LLAMA, **HALF)
    layer = [name for name in names(work_in(unit, "layers.0")) if name not in ("reshape", "cast")]
    assert layer == [
        *("rms_norm", "matmul", "matmul", "matmul"),
        *("fused_rotary_position_embedding", "fused_rotary_position_embedding", "flash_attn"),
        *("matmul", "add", "rms_norm", "matmul", "matmul", "swiglu", "matmul", "add"),
    ]
    (flash,) = named(unit, "flash_attn")
    assert flash.operand_source(1).shape == [2, 6, 2, 8]  # Its keys are not repeated.
    assert work_of(flash).flops == 2 * (2 * 2 * 4 * 6 * 6 * 8) / 2  # Half of two products.


def test_only_a_square_triangle_counts_as_causal():
    unit = before(Fact.GRADIENTS, attention_problem(*attention.FORMS), **HALF)
    # An added mask needs a second call, on detached values.
    kernels = [op for op in work_in(unit) if ops.short_name(op).startswith("flash")]
    calls = [op for op in kernels if not op.operand_source(2).stop_gradient]
    found = dict(zip(attention.FORMS, calls, strict=True))
    causal = {form.__name__ for form, op in found.items() if op.attrs()["causal"]}
    assert causal == {"sdpa_causal", "filled", "by_positions", "interleaved"}
    grouped = {form.__name__ for form, op in found.items() if op.operand_source(1).shape[2] == 2}
    assert grouped == {"sdpa_grouped", "interleaved"}
    sizes = {
        form.__name__: op.result(0).shape[-1] for form, op in found.items() if "mask" in op.name()
    }
    # Only a mask of floats may be a bias too, which takes more features.
    assert sizes == {"sdpa_padded": 8, "chosen": 8, "one_head": 32 + 8}


def test_paddles_own_causal_softmax_becomes_flash_attention_too():
    def form(q, k, v, keep):
        weights = paddle.incubate.softmax_mask_fuse_upper_triangle(scores_of(q, k))
        return paddle.matmul(weights, *heads_first(v)).transpose([0, 2, 1, 3])

    unit = before(Fact.GRADIENTS, attention_problem(form), **HALF)  # Its ops live as long as it.
    (flash,) = named(unit, "flash_attn")
    assert flash.attrs()["causal"]


def learned_bias(q, k, v, keep):
    return mixed(scores_of(q, k) + q[:, :, 0, 0].unsqueeze([1, 2]), v)


def weights_used_twice(q, k, v, keep):
    weights = F.softmax(scores_of(q, k))
    return paddle.matmul(weights, *heads_first(v)).transpose([0, 2, 1, 3]) + weights.max()


def narrow_heads(q, k, v, keep):
    return mixed(scores_of(q[..., :4], k[..., :4]), v)


def odd_heads(q, k, v, keep):
    return F.scaled_dot_product_attention(*(x.reshape([0, 0, 8, 4]) for x in (q, k, v)))


def in_a_branch(q, k, v, keep):
    return paddle.static.nn.cond(keep.sum() > 0, lambda: mixed(scores_of(q, k), v), lambda: v * 1)


@pytest.mark.parametrize(
    ("form", "options", "reason"),
    [
        (learned_bias, {}, "mask needs a gradient"),
        (weights_used_twice, {}, "another use"),
        (narrow_heads, {}, "keys have 4 features, and its values 8"),
        (odd_heads, {}, "head size, 4,"),
        (in_a_branch, {}, "inside a branch"),
        (attention.sdpa_causal, {"mix_precision": None}, "computed in float32"),
        (attention.sdpa_causal, {"mix_precision": {"custom_black_list": ["matmul_v2"]}}, "float32"),
        (attention.sdpa_causal, {"flash_attention": False}, "turned off"),
    ],
)
def test_attention_that_the_kernel_cannot_take_stays_and_is_reported(form, options, reason):
    unit = before(Fact.GRADIENTS, attention_problem(form).fixed(), **HALF | options)
    assert not named(unit, "flash_attn")
    assert fusion_lines(unit)[0].startswith("not fused  flash attention in the model: ")
    assert reason in fusion_lines(unit)[0]


def test_a_gpu_before_ampere_gets_no_flash_attention(tmp_path):
    volta = tmp_path / "v100.yaml"
    volta.write_text(
        "{name: V100, device: gpu, compute_capability: 7.0, bytes_per_second: 9.0e+11,"
        " flops_per_second: {float16: 1.25e+14}, link: {bytes_per_second: 1.5e+11}}"
    )
    unit = before(Fact.GRADIENTS, LLAMA, hardware=volta, **HALF)
    assert "needs compute capability 8.0, and the GPU has 7.0" in "".join(fusion_lines(unit))


def test_fusions_can_be_turned_off_together_or_one_by_one():
    assert outcomes_of(before(Fact.SCHEDULE, LLAMA, fused_kernels=False, **HALF)) == []
    unit = before(Fact.SCHEDULE, LLAMA, fused_kernels={"swiglu": False}, **HALF)
    found = names(work_in(unit))
    assert "swiglu" not in found
    assert {"silu", "rms_norm", "flash_attn"} <= set(found)


def test_w_is_one_product_for_each_matrix_and_a_sum_for_its_bias():
    problem = Problem(lambda: MLP(depth=2), vectors).fixed()
    unit = before(Fact.SCHEDULE, problem, pp_degree=2, schedule_mode="ZBH1", **HALF)
    late = [op for op in work_in(unit, "layers.1") if labels.job(op) is Kind.W]
    assert names(late) == ["add_grad", "cast", "add_", "fused_linear_param_grad_add"]
    (accumulator,) = ops.mutated(late[-1])
    assert accumulator.dtype == paddle.float32
    assert names(work_in(unit, "layers.1"))[0] == "linear_v2"


class Gated(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.first, self.a, self.b, self.c = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x, y):
        x = self.first(x)
        return F.mse_loss(self.a(x) * self.b(x) + self.c(x), y)


@pytest.mark.parametrize(
    ("width", "choice", "products"), [(8, None, 2), (8, False, 4), (1024, None, 4), (1024, True, 2)]
)
def test_products_are_packed_where_that_is_faster_or_on_request(width, choice, products):
    problem = Problem(lambda: Gated(width), lambda rng, n: vectors(rng, n, width)).fixed()
    unit = before(Fact.STAGES, problem, fused_kernels={"packed_products": choice}, **HALF)
    assert len(named(unit, "linear_v2")) == products


def test_no_cut_parts_a_packed_product_from_its_backward():
    unit = before(Fact.STAGES, LLAMA, fused_kernels={"packed_products": True}, **HALF)
    chain = ForwardOps(unit.program)
    kinds = names(chain.ops)
    inside = [at for at, kind in enumerate(kinds) if kind == "split" or kinds[at - 1] == "concat"]
    assert inside
    assert not chain.can_cut[inside].any()


def test_a_padded_encoder_stores_nothing_of_queries_by_keys():
    def make_batch(rng, samples):
        return attention.padded_sequences(rng, samples, 72)

    unit = before(Fact.SCHEDULE, Problem(attention.Translator, make_batch, ()), **HALF)
    shapes = [
        v.shape for op in work_in(unit, "transformer.encoder") for v in ops.tensor_results(op)
    ]
    assert "flashmask_attention" in names(work_in(unit, "transformer.encoder"))
    assert not [shape for shape in shapes if shape.count(72) > 1]


@pytest.mark.parametrize(("level", "kernel"), [(1, "index_add_"), (2, "index_add")])
def test_an_embeddings_gradient_is_summed_in_float32(level, kernel):
    unit = before(Fact.SCHEDULE, LLAMA, dp_degree=2, sharding_stage=level, **HALF)
    (rows,) = named(unit, kernel)
    assert rows.result(0).dtype == paddle.float32
    assert not named(unit, "embedding_grad")


def test_activations_grow_linearly_with_the_sequence():
    def activation_bytes(length):
        with paddle.LazyGuard():
            model = Llama(LlamaConfig(1024, 1024, 2, 8, length, num_key_value_heads=2))
        spec = [paddle.static.InputSpec([1, length], "int64")] * 2
        unit = Compiler(model, sgd(model), spec, PipelineOptions(**HALF)).training()
        (rank,) = estimate_memory(unit).ranks
        return rank.peak_bytes - rank.resident_bytes

    assert activation_bytes(32768) / activation_bytes(2048) == pytest.approx(16, rel=0.1)
