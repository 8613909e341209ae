"""Matmul and attention, where the cpu device spends its time."""

import numpy as np

from ...artifact.network import Node
from . import threads

FEW_ROWS = 4  # up to here, reading a block of weights once a row beats BLAS's repacking of all of them
WEIGHTS_PER_BLOCK = 2**15  # such a block stays in the core's own cache
MIN_THREADED_SIZE = 2**25  # multiplications from which our threads share a matmul, in place of BLAS's
SCORES_PER_BLOCK = 2**21  # a thread holds at most this many attention scores, however long the sequence
ROWS_PER_BLOCK = 256
SAFE_SUMS = (1e-18, 1e18)  # sums of exponentials well inside float32's range


def matmul(node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = (x.mT if transposed else x for x, transposed in zip((a, b), node["transpose"], strict=True))
    if a.ndim != 2 or b.ndim != 2 or len(a) == 1:
        return a @ b
    if len(a) <= FEW_ROWS and b.size >= 8 * WEIGHTS_PER_BLOCK and b.flags.f_contiguous:
        return _few_rows(np.ascontiguousarray(a), b.T)
    if len(a) <= 64 or len(a) * b.size < MIN_THREADED_SIZE:
        return a @ b
    # BLAS's threads spin for a while after a matmul, which would slow ours in the layers that follow.
    result = np.empty((len(a), b.shape[1]), np.float32)
    shares = threads.spans(max(result.shape), -(-max(result.shape) // threads.count()))
    if len(a) >= b.shape[1]:
        threads.spread(lambda rows: np.matmul(a[rows], b, out=result[rows]), shares)
    else:
        threads.spread(lambda columns: np.matmul(a, b[:, columns], out=result[:, columns]), shares)
    return result


def _few_rows(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """[row, in] by [out, in], as one GEMV for each row and each block of the weight."""
    (outputs, inputs), rows = weight.shape, len(x)
    size = max(8, WEIGHTS_PER_BLOCK // inputs // 8 * 8)
    count, rest = divmod(outputs, size)
    blocks = weight[: count * size].reshape(count, 1, size, inputs)
    parts = np.empty((count, rows, size, 1), np.float32)
    shares = threads.spans(count, max(1, -(-count // threads.count())))
    threads.spread(lambda share: np.matmul(blocks[share], x[:, :, None], out=parts[share]), shares)
    result = parts.swapaxes(0, 1).reshape(rows, count * size)
    return np.concatenate([result, x @ weight[-rest:].T], 1) if rest else result


def attention(
    node: Node, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """Unscaled attention over [batch, head, row, channel]. Causal rows are aligned with the last keys."""
    batches, heads, rows, _ = queries.shape
    length, group = keys.shape[2], heads // keys.shape[1]
    block = max(1, min(rows, SCORES_PER_BLOCK // length, ROWS_PER_BLOCK))
    future = np.triu(np.full((block, block), -np.inf, np.float32), 1) if node["causal"] else None
    mask = None if mask is None else np.broadcast_to(mask, (batches, heads, rows, length))
    ones = np.ones((length, 1), np.float32)
    # Stored row by row, as the layer that follows wants it.
    result = np.empty((batches, rows, heads, values.shape[3]), np.float32).swapaxes(1, 2)

    def attend(place: tuple[int, ...]) -> None:
        batch, head = place
        key, value = (np.ascontiguousarray(x[batch, head // group]) for x in (keys, values))
        room = np.empty(block * length, np.float32)

        def weigh(first: int, last: int, shifted: bool) -> tuple[np.ndarray, np.ndarray]:
            seen = length - rows + last if node["causal"] else length
            scores = room[: (last - first) * seen].reshape(-1, seen)
            np.matmul(queries[batch, head, first:last], key[:seen].T, out=scores)
            if future is not None:
                scores[:, first - last :] += future[: last - first, : last - first]
            if mask is not None:
                part = mask[batch, head, first:last]
                scores += np.where(part, np.float32(0), np.float32(-np.inf)) if part.dtype == bool else part
            if shifted:
                scores -= scores.max(-1, keepdims=True)
            return np.exp(scores, out=scores), scores @ ones[:seen]

        # Subtracting each row's maximum costs two passes, so only a head that turns out to need it does.
        shifted = False
        for first in range(0, rows, block):
            last = min(rows, first + block)
            weights, sums = weigh(first, last, shifted)
            if not shifted and not SAFE_SUMS[0] < sums.min() <= sums.max() < SAFE_SUMS[1]:
                weights, sums = weigh(first, last, shifted := True)
            np.divide(weights @ value[: weights.shape[1]], sums, out=result[batch, head, first:last])

    with np.errstate(over="ignore", invalid="ignore"):
        threads.spread(attend, list(np.ndindex(batches, heads)))
    return result
