"""The KV cache, and the two ways of attending over it."""

from dataclasses import replace

from oar_plugins import Attention
from oar_runtime.compat import old_names

from ..errors import sizes_from_config
from ..graph.program import Storage
from ..graph.tensor import Tensor, attention, concat
from . import HeadNorms, Layer, RmsNorm, Rotary, query_scales
from .decoder import Attend, TextConfig

__getattr__ = old_names(__name__)


class KvCache:
    """The KV cache's buffers: for each layer, a pool of keys and one of values, as [token, KV head, channel]."""

    def __init__(self, storage: Storage, config: TextConfig, rotary: Rotary | None, capacity: int) -> None:
        self.storage, self.rotary, self.capacity = storage, rotary, capacity
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim, self.scale = config.head_dim, config.head_dim**-0.5

    def pools(self, layer: str) -> tuple[str, str]:
        names = (f"{layer}.keys", f"{layer}.values")
        for name in names:
            self.storage.declare(name, self.storage.dtype, self.capacity, self.kv_heads, self.head_dim)
        return names

    def split(self, qkv: Tensor) -> list[Tensor]:
        return qkv.reshape(0, -1, self.head_dim).split([self.heads, self.kv_heads, self.kv_heads], 1)

    def rotation(self, positions: Tensor) -> Layer:
        return self.rotary(positions) if self.rotary else lambda x: x

    def chunk(self, positions: Tensor, mask: Tensor | None = None) -> Attend:
        """Attention for a prefill chunk: TensorRT's, over the cached rows and the new ones, which land after them.

        It is causal, unless `mask` says which keys each row sees.
        """
        rotate = self.rotation(positions)

        def attend(layer: str, qkv: Tensor, norms: HeadNorms | None = None) -> Tensor:
            program = qkv.program
            heads = [self.heads, self.kv_heads]  # queries and keys stay one tensor, to share their launches
            both, values = qkv.reshape(0, -1, self.head_dim).split([sum(heads), self.kv_heads], 1)
            both, scales = both.cast("fp32"), query_scales(self.scale, heads)
            if norms:
                both = (
                    norms.around(rotate, both, RmsNorm.by_head([norms.queries, norms.keys], heads)) * scales
                )
            else:
                both = rotate(both * scales)
            queries, keys = both.cast(qkv.dtype).split(heads, 1)
            operands = [queries]
            for pool, new in zip(self.pools(layer), (keys, values), strict=True):
                program.write(new, pool, "rows", start="end")
                operands.append(concat([program.read(pool, "past", start="start"), new], 0))
            return attention(*operands, causal=mask is None, mask=mask).reshape(0, self.heads * self.head_dim)

        return attend

    def step(self, rows: Tensor) -> Attend:
        """Attention for the few rows of a decode step: our kernel, which cuts the network."""
        program, rotary = rows.program, self.rotary
        tables = [rotary.cos, rotary.sin] if rotary else []
        sizes = (rows.shape[0], program.dtype, self.heads, self.kv_heads, self.head_dim)
        unrotated = self.head_dim - (2 * rotary.cos.shape[1] if rotary else 0)
        with sizes_from_config():
            plugin = Attention(*sizes, bool(rotary and rotary.interleaved), self.scale, unrotated=unrotated)

        def attend(layer: str, qkv: Tensor, norms: HeadNorms | None = None) -> Tensor:
            kernel, weights = plugin, list(tables)
            if norms:
                kernel = replace(plugin, normed=True, norm_first=norms.before_rotary)
                kernel = replace(kernel, epsilon=norms.keys.epsilon, norm_offset=norms.keys.offset)
                weights.append(norms.weights)
            return program.call(kernel, qkv, rows, *weights, *map(program.read, self.pools(layer)))[0]

        return attend
