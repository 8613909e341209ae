"""The gated delta net as a layer's mixer, and a KV cache that holds its state beside the keys and values."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from oar_plugins import Plugin
from oar_plugins.delta_net import DeltaNet, DeltaNetPrepare, DeltaNetScan
from oar_runtime.config import Config

from ..checkpoint import Checkpoint
from ..errors import sizes_from_config
from ..graph.program import ProgramBuilder
from ..graph.tensor import Tensor
from ..graph.weight import join
from . import HeadNorms, Linear, RmsNorm
from .decoder import Attend
from .kv_cache import KvCache


class GatedDeltaNet:
    """A gated delta net's weights. `name` is their prefix in the checkpoint, and names its state too."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: Config) -> None:
        width, size = config.size("hidden_size"), config.size("linear_key_head_dim")
        config.expect("linear_value_head_dim", size)
        key_heads, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
        taps, convolved = config.size("linear_conv_kernel_dim"), (2 * key_heads + heads) * size
        self.name, self.sizes = name, (key_heads, heads, size, taps)

        outputs = {"qkv": convolved, "z": heads * size, "b": heads, "a": heads}
        parts = [Linear.load(checkpoint, f"{name}.in_proj_{part}", width, n) for part, n in outputs.items()]
        self.in_proj = Linear.joined(f"{name}.in_proj", parts)
        self.taps = checkpoint.take(f"{name}.conv1d.weight", convolved, 1, taps).permute(2, 1, 0)
        rates = [checkpoint.take(f"{name}.{part}", heads).reshape(1, heads) for part in ("A_log", "dt_bias")]
        self.rates = replace(join(f"{name}.rates", rates), dtype="fp32")
        self.norm = RmsNorm(checkpoint, f"{name}.norm", size, config.number("rms_norm_eps"))  # not 1 + w
        self.norm.weight = replace(self.norm.weight, dtype="fp32")
        self.out_proj = Linear.load(checkpoint, f"{name}.out_proj", heads * size, width)
        with sizes_from_config():
            self.step_kernel(1, "fp32")

    def step_kernel(self, rows: int, dtype: str) -> DeltaNet:
        return DeltaNet(rows, dtype, *self.sizes, self.norm.epsilon)


@dataclass(frozen=True)
class Mixers:
    """An `Attend` that offers the recurrence too."""

    attend: Attend
    recur: Callable[[GatedDeltaNet, Tensor], Tensor]  # from in_proj's output to out_proj's input

    def __call__(self, layer: str, qkv: Tensor, norms: HeadNorms | None = None) -> Tensor:
        return self.attend(layer, qkv, norms)


class RecurrentCache(KvCache):
    """A KV cache that also holds the recurrent state of a hybrid model's delta net layers."""

    def chunk(self, positions: Tensor, mask: Tensor | None = None) -> Mixers:
        """For prefill: two kernels, which cut the network, and the gated norm in TensorRT."""
        program = positions.program
        place = [program.read(name) for name in ("state", "prefill.past", "prefill.last")]

        def recur(net: GatedDeltaNet, mixed: Tensor) -> Tensor:
            sizes = (program.dims["rows"][2], program.dtype, *net.sizes)
            prepare, scan = DeltaNetPrepare(*sizes), DeltaNetScan(*sizes)
            ring, matrices = (_states(program, net, kernel) for kernel in (prepare, scan))
            prepared = program.call(prepare, mixed, *place, net.taps, net.rates, *ring, rows="rows")
            (answers,) = program.call(scan, *prepared, *place, *matrices, rows="rows")
            _, heads, size = answers.shape
            z = mixed.narrow(1, net.taps.shape[-1], heads * size).reshape(0, heads, size).cast("fp32")
            return (net.norm(answers) * z.silu()).cast(mixed.dtype).reshape(0, heads * size)

        return Mixers(super().chunk(positions, mask), recur)

    def step(self, rows: Tensor) -> Mixers:
        program = rows.program

        def recur(net: GatedDeltaNet, mixed: Tensor) -> Tensor:
            kernel = net.step_kernel(rows.shape[0], program.dtype)
            norm = replace(net.norm.weight, name=f"{net.norm.weight.name}.flat")  # prefill's has rank 3
            states = _states(program, net, kernel)
            return program.call(kernel, mixed, rows, net.taps, net.rates, norm, *states)[0]

        return Mixers(super().step(rows), recur)


def _states(program: ProgramBuilder, net: GatedDeltaNet, kernel: Plugin) -> list[Tensor]:
    """What the kernel updates. They are declared for one lane, and a device gives each lane its own."""
    params = {f"{net.name}.{param.name}.states": param for param in kernel.params if param.role == "update"}
    for name, param in params.items():
        program.storage.declare(name, param.dtype, 1, *param.shape[1:])
    return [program.read(name) for name in params]
