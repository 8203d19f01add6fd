"""One file holds a whole check, and each workload is judged alone: put traces together, and take them apart."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aria_tiny_lab.core.traces.rows import LOGITS, REQUEST, STEP, Rows
from aria_tiny_lab.core.traces.trace import Trace


def _stacked(tables: list[Tensor]) -> Tensor:
    return pad_sequence([row for table in tables for row in table], batch_first=True)


def _offsets(traces: Sequence[Trace]) -> list[Tensor]:
    """What to add to each trace's tags, so that its requests and steps follow those of the one before."""
    offsets = [torch.zeros(4, dtype=torch.int32)]
    for trace in traces[:-1]:
        offsets.append(offsets[-1].clone())
        offsets[-1][REQUEST] += len(trace.requests)
        offsets[-1][STEP] += next(iter(trace.rows.values()))[0].tags[:, STEP].max() + 1
    return offsets


def joined(traces: Sequence[Trace]) -> Trace:
    """Of one engine's model. A value that some lack has no rows for their requests."""
    offsets, rows = _offsets(traces), {}
    for key in dict.fromkeys(key for trace in traces for key in trace.rows):
        having = [(trace.rows[key], offset) for trace, offset in zip(traces, offsets, strict=True) if key in trace.rows]
        rows[key] = [
            Rows(
                torch.cat([shards[rank].values for shards, _ in having]),
                torch.cat([shards[rank].tags + offset for shards, offset in having]),
            )
            for rank in range(len(having[0][0]))
        ]
    gaps = {key: max(each.rank_gaps.get(key, 0.0) for each in traces) for trace in traces for key in trace.rank_gaps}
    return replace(
        traces[0],
        input_ids=_stacked([trace.input_ids for trace in traces]),
        attention_mask=_stacked([trace.attention_mask for trace in traces]),
        requests=[request for trace in traces for request in trace.requests],
        rows=rows,
        rank_gaps=gaps,
        uneven=sorted({label for trace in traces for label in trace.uneven}),
        attachments={name: tensor for trace in traces for name, tensor in trace.attachments.items()},
        adapters={name: config for trace in traces for name, config in trace.adapters.items()},
    )


def _only(trace: Trace, numbers: list[int]) -> Trace:
    renumbered = torch.full((len(trace.requests),), -1, dtype=torch.int32)
    renumbered[numbers] = torch.arange(len(numbers), dtype=torch.int32)

    def kept(shard: Rows) -> Rows:
        tags = shard.tags.clone()
        tags[:, REQUEST] = renumbered[tags[:, REQUEST]]
        is_kept = tags[:, REQUEST] >= 0
        return Rows(shard.values[is_kept], tags[is_kept], shard.token_axis)

    rows = {key: list(map(kept, shards)) for key, shards in trace.rows.items()}
    width = int(trace.attention_mask[numbers].sum(1).max())
    return replace(
        trace,
        input_ids=trace.input_ids[numbers, :width],
        attention_mask=trace.attention_mask[numbers, :width],
        requests=[trace.requests[number] for number in numbers],
        rows={key: shards for key, shards in rows.items() if len(shards[0].tags) or key == LOGITS},
    )


def by_workload(trace: Trace) -> dict[str, Trace]:
    numbers: dict[str, list[int]] = {}
    for number, request in enumerate(trace.requests):
        numbers.setdefault(request.workload, []).append(number)
    if len(numbers) == 1:
        return dict.fromkeys(numbers, trace)
    return {name: _only(trace, its_own) for name, its_own in numbers.items()}
