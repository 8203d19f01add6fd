"""Three ports of transformers models, in three styles. Each is built from its reference, and has no config."""

import torch
import torch.nn.functional as F
from torch import nn


def linear(weight, bias=None):
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone())
    layer.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    return layer


def table(embedding):
    return nn.Embedding.from_pretrained(embedding.weight.detach().clone())


def angles(positions, size, base):
    return positions[:, None].float() * base ** (-torch.arange(0, size, 2) / size)


class Scale(nn.Module):
    """An RMS norm whose name does not say so."""

    def __init__(self, norm):
        super().__init__()
        self.gain, self.eps = nn.Parameter(norm.weight.detach().clone()), norm.variance_epsilon

    def forward(self, x):
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype) * self.gain


class FastAttention(nn.Module):
    """Its QKV is fused, and permuted so that RoPE turns neighbouring channels. It keeps its own cache."""

    def __init__(self, source):
        super().__init__()
        self.size, self.base = source.head_dim, source.config.rope_parameters["rope_theta"]
        self.scale, self.cache_slip = source.scaling, 0
        turned = [part.weight.unflatten(0, (-1, 2, self.size // 2)) for part in (source.q_proj, source.k_proj)]
        parts = [each.transpose(1, 2).flatten(0, 2) for each in turned] + [source.v_proj.weight]
        self.widths = [len(part) for part in parts]
        self.wqkv, self.wo = linear(torch.cat(parts)), linear(source.o_proj.weight)

    def turn(self, x, positions):
        turns = torch.exp(1j * angles(positions, self.size, self.base))
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    def forward(self, x, positions):
        batch, tokens, _ = x.shape
        q, k, v = (y.view(batch, tokens, -1, self.size).transpose(1, 2) for y in self.wqkv(x).split(self.widths, -1))
        if positions[0] > 0:
            k = torch.cat([self.keys, self.turn(k, positions + self.cache_slip)], 2)
            v = torch.cat([self.values, v], 2)
        else:
            k = self.turn(k, positions)
        self.keys, self.values = k, v
        mask = positions[:, None] >= torch.arange(k.shape[2])
        y = F.scaled_dot_product_attention(self.turn(q, positions), k, v, mask, scale=self.scale, enable_gqa=True)
        return self.wo(y.transpose(1, 2).flatten(2))


class FastMlp(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.w1, self.w3, self.w2 = (
            linear(each.weight) for each in (source.gate_proj, source.up_proj, source.down_proj)
        )
        self.act = F.silu

    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.w3(x))


class FastLayer(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.mix, self.feed = FastAttention(source.self_attn), FastMlp(source.mlp)
        self.second, self.first = Scale(source.post_attention_layernorm), Scale(source.input_layernorm)

    def forward(self, x, positions):
        x = x + self.mix(self.first(x), positions)
        return x + self.feed(self.second(x))


class Fast(nn.Module):
    """A Llama in the style of gpt-fast."""

    def __init__(self, source):
        super().__init__()
        self.output, self.last = linear(source.lm_head.weight), Scale(source.model.norm)
        self.tokens = table(source.model.embed_tokens)
        self.stack = nn.ModuleList(map(FastLayer, source.model.layers))

    def forward(self, idx, input_pos=None):
        x = self.tokens(idx)
        for layer in self.stack:
            x = layer(x, torch.arange(idx.shape[1]) if input_pos is None else input_pos)
        return self.output(self.last(x))


class AddNorm(Scale):
    def forward(self, x, residual=None):
        total = x.float() if residual is None else x.float() + residual.float()
        return super().forward(total).to(x.dtype), total.to(x.dtype)


class FlatLayer(nn.Module):
    """It holds every matrix itself, so there is no module for attention or for the MLP."""

    def __init__(self, source):
        super().__init__()
        attention, mlp = source.self_attn, source.mlp
        parts = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        self.size, self.widths = attention.head_dim, [len(part) for part in parts]
        self.base = attention.config.rope_parameters["rope_theta"]
        self.qkv, self.out = linear(torch.cat(parts)), linear(attention.o_proj.weight)
        self.q_norm, self.k_norm = Scale(attention.q_norm), Scale(attention.k_norm)
        self.gate_up = linear(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        self.down = linear(mlp.down_proj.weight)
        self.first, self.second = AddNorm(source.input_layernorm), AddNorm(source.post_attention_layernorm)

    def turn(self, x, positions):
        turns = angles(positions, self.size, self.base)[:, None]
        a, b = x.float().chunk(2, -1)
        return torch.cat([a * turns.cos() - b * turns.sin(), b * turns.cos() + a * turns.sin()], -1).to(x.dtype)

    def forward(self, positions, x, residual):
        x, residual = self.first(x, residual)
        q, k, v = (y.reshape(len(positions), -1, self.size) for y in self.qkv(x).split(self.widths, -1))
        heads = self.turn(self.q_norm(q), positions), self.turn(self.k_norm(k), positions), v
        y = F.scaled_dot_product_attention(*(h.transpose(0, 1) for h in heads), is_causal=True, enable_gqa=True)
        x, residual = self.second(self.out(y.transpose(0, 1).flatten(1)), residual)
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up), residual


class Flat(nn.Module):
    """A Qwen3 in the style of nano-vllm: flat tokens, norms that add the residual, and logits on request."""

    def __init__(self, source):
        super().__init__()
        self.tokens, self.head = table(source.model.embed_tokens), linear(source.lm_head.weight)
        self.stack, self.last = nn.ModuleList(map(FlatLayer, source.model.layers)), AddNorm(source.model.norm)

    def forward(self, input_ids, positions):
        x, residual = self.tokens(input_ids), None
        for layer in self.stack:
            x, residual = layer(positions, x, residual)
        return self.last(x, residual)[0]

    def compute_logits(self, x):
        return self.head(x)


def layer_norm(source):
    norm = nn.LayerNorm(source.normalized_shape, source.eps)
    norm.load_state_dict(source.state_dict())
    return norm


class NanoAttention(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.heads = source.num_heads
        self.qkv, self.out = (linear(each.weight.T, each.bias) for each in (source.c_attn, source.c_proj))

    def forward(self, x):
        batch, tokens, _ = x.shape
        q, k, v = self.qkv(x).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Nano(nn.Module):
    """A GPT-2 in the style of nanoGPT, which returns the last position's logits and no loss."""

    def __init__(self, source):
        super().__init__()
        trunk, self.body = source.transformer, nn.Sequential()
        self.places, self.tokens, self.last = table(trunk.wpe), table(trunk.wte), layer_norm(trunk.ln_f)
        for layer in trunk.h:
            up, down = (linear(each.weight.T, each.bias) for each in (layer.mlp.c_fc, layer.mlp.c_proj))
            self.body.append(Residual(layer_norm(layer.ln_1), NanoAttention(layer.attn)))
            self.body.append(Residual(layer_norm(layer.ln_2), up, nn.GELU("tanh"), down, nn.Dropout(0.5)))

    def forward(self, idx, targets=None):
        x = self.body(self.places(torch.arange(idx.shape[1])) + self.tokens(idx))
        return F.linear(self.last(x)[:, [-1]], self.tokens.weight), None
