"""SparseVLM written the slow, obvious way, on a stock model: one row, no cache, whole attention matrices, Python lists.

It shares no code with the package.
"""

import inspect
import math
from dataclasses import dataclass

import torch

from tests.toys import IMAGE


@dataclass
class Token:
    column: int
    position: int | tuple[int, int, int]
    state: torch.Tensor
    turn: int | None  # None for text
    merged: bool = False
    later: torch.Tensor | None = None  # (layers, hidden), to add after each of the first layers


@dataclass
class Turn:
    """The prompt columns `start` to `end`, and `k` for each pruning layer."""

    start: int
    end: int
    counts: dict[int, int]


def find_raters(visual, text):
    means = torch.stack([token.state for token in visual]) @ torch.stack([token.state for token in text]).T
    means = means.softmax(1).mean(0)
    return [token for token, mean in zip(text, means, strict=True) if mean > means.mean()] or text


def cluster(points, count):
    """The centres, best first, and the members of each."""
    indices = range(len(points))
    points = points.double()
    distance = ((points[:, None] - points[None]).square().sum(-1).sqrt() / math.sqrt(points.shape[1])).tolist()
    density = [math.exp(-sum(d * d for d in sorted(row)[:count]) / count) for row in distance]
    largest = max(map(max, distance))
    delta = [
        min((distance[i][j] for j in indices if (density[j], -j) > (density[i], -i)), default=largest) for i in indices
    ]
    centres = sorted(indices, key=lambda i: -density[i] * delta[i])[:count]
    home = [i if i in centres else min(centres, key=lambda centre: distance[i][centre]) for i in indices]
    return centres, [[i for i in indices if home[i] == centre] for centre in centres]


def prune(tokens, turn, scores, k, prune_flag, merge_flag):
    visual = [token for token in tokens if token.turn == turn]
    best = sorted(visual, key=lambda token: -scores[token.column])
    k = min(k, len(visual) - 1)
    if prune_flag:
        kept, pool = best[:k], best[k:][: math.floor(0.3 * (len(visual) - k)) + 1]
    else:
        kept, pool = best[len(visual) - k :], best[: len(visual) - k]
    summaries = []
    if merge_flag:
        centres, clusters = cluster(torch.stack([token.state for token in pool]), len(pool) // 10 + 1)
        for centre, members in zip(centres, clusters, strict=True):
            mean = torch.stack([pool[member].state for member in members]).mean(0)
            later = None if pool[0].later is None else torch.stack([pool[member].later for member in members]).mean(0)
            summaries.append(Token(pool[centre].column, pool[centre].position, mean, turn, True, later))
    kept_columns, result = {token.column for token in kept}, []
    for token in tokens:
        if token.turn != turn or token.column in kept_columns:
            result.append(token)
        if token is visual[-1]:
            result += summaries
    return result


def run_layer(decoder, layer, tokens):
    """Advance the tokens' states, and return the attention matrix, averaged over heads."""
    states = torch.stack([token.state for token in tokens])[None]
    positions = torch.tensor([token.position for token in tokens])
    rotation = decoder.rotary_emb(states, positions[None] if positions.ndim == 1 else positions.T[:, None])
    mask = torch.full((len(tokens), len(tokens)), -math.inf).triu(1)[None, None]
    _, attention = layer.self_attn(layer.input_layernorm(states), position_embeddings=rotation, attention_mask=mask)
    outputs = layer(states, attention_mask=mask, position_embeddings=rotation)[0]
    for token, output in zip(tokens, outputs, strict=True):
        token.state = output
    return attention[0].mean(0)


def features_of(stock, inputs, kind):
    """For each token of that kind, (layers, hidden): its input, then what later layers add."""
    names = inspect.signature(encode := getattr(stock.model, f"get_{kind}_features")).parameters
    encoded = encode(**{name: value for name, value in inputs.items() if name in names})
    by_layer = [encoded.pooler_output, *(encoded.get("deepstack_features") or ())]
    yield from torch.stack([torch.cat([*parts]) for parts in by_layer], dim=1)


def positions_of(stock, inputs, kinds):
    if not hasattr(stock.model, "get_rope_index"):
        return range(len(kinds))
    types = torch.tensor([[{None: 0, "image": 1, "video": 2}[kind] for kind in kinds]])
    return stock.model.get_rope_index(**inputs | {"mm_token_type_ids": types})[0][:, 0].T.tolist()


def kinds_of(config):
    """Token id to the kind of media that it stands for."""
    return {getattr(config, "image_token_id", IMAGE): "image", getattr(config, "video_token_id", None): "video"}


def plain_logits(stock, inputs, turns, prune_flag=True, merge_flag=True, renumber_positions=False):
    """Logits for one unpadded row, (length, vocabulary). `stock` must use eager attention."""
    decoder, ids = stock.get_decoder(), inputs["input_ids"][0].tolist()
    features = {kind: features_of(stock, inputs, kind) for kind in ("image", "video")}
    homes = [
        next((index for index, one in enumerate(turns) if one.start <= column < one.end), None)
        for column in range(len(ids))
    ]
    kinds = [None if turn is None else kinds_of(stock.config).get(one) for one, turn in zip(ids, homes, strict=True)]
    tokens = []
    for column, position in enumerate(positions_of(stock, inputs, kinds)):
        if kinds[column]:
            own = next(features[kinds[column]])
            tokens.append(Token(column, position, own[0], homes[column], later=own[1:]))
        else:
            tokens.append(Token(column, position, decoder.embed_tokens.weight[ids[column]], None))
    raters = []
    for index, turn in enumerate(turns):
        visual = [token for token in tokens if token.turn == index]
        raters.append({token.column for token in find_raters(visual, tokens[visual[-1].column + 1 : turn.end])})

    for depth, layer in enumerate(decoder.layers):
        attention, columns = run_layer(decoder, layer, tokens), [token.column for token in tokens]
        for index, turn in enumerate(turns):
            if depth in turn.counts:
                rows = [row for row, column in enumerate(columns) if column in raters[index]]
                scores = dict(zip(columns, attention[rows].mean(0).tolist(), strict=True))
                tokens = prune(tokens, index, scores, turn.counts[depth], prune_flag, merge_flag)
        for token in tokens:
            if token.later is not None and depth < len(token.later):
                token.state = token.state + token.later[depth]
        if renumber_positions:
            for position, token in enumerate(tokens):
                token.position = position

    logits = [torch.zeros(stock.lm_head.out_features)] * len(ids)
    for token in tokens:
        if not token.merged:
            logits[token.column] = stock.lm_head(decoder.norm(token.state))
    return torch.stack(logits)


def turn_of(model, sample, start=0, pruning=None):
    """A turn with the counts that the model plans. The counts themselves are checked in test_budget.py."""
    tokens = sum(one in kinds_of(model.config) for one in sample.ids.tolist())
    plan = model.config.pruning_settings(pruning).plan(tokens, model.config.text_config.num_hidden_layers)
    return Turn(start, start + len(sample), {step.layer: step.kept for step in plan})
