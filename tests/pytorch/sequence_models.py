"""Small models of sequences, tables and graphs, each written in a style that people use."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

WORDS = 11


class GPT(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.transformer = nn.ModuleDict(
            {"wte": nn.Embedding(WORDS, dim), "wpe": nn.Embedding(16, dim)}
        )
        self.ln, self.c_attn, self.c_proj = (
            nn.LayerNorm(dim),
            nn.Linear(dim, 3 * dim),
            nn.Linear(dim, dim),
        )
        self.lm_head = nn.Linear(dim, WORDS, bias=False)
        self.transformer.wte.weight = self.lm_head.weight
        self.register_buffer("bias", torch.tril(torch.ones(16, 16)).view(1, 1, 16, 16))

    def forward(self, idx, targets=None):
        B, T = idx.size()
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(0, T, device=idx.device))
        q, k, v = (
            y.view(B, T, 2, -1).transpose(1, 2) for y in self.c_attn(self.ln(x)).split(8, dim=2)
        )
        att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        att = F.softmax(att.masked_fill(self.bias[:, :, :T, :T] == 0, float("-inf")), dim=-1)
        logits = self.lm_head(
            x + self.c_proj((att @ v).transpose(1, 2).contiguous().view(B, T, -1))
        )
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.view(-1, WORDS), targets.view(-1), ignore_index=0)


class RotaryDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gain = nn.Embedding(WORDS, 8), nn.Parameter(torch.ones(8))
        self.wq, self.wk, self.wv = (
            nn.Linear(8, 8, False),
            nn.Linear(8, 4, False),
            nn.Linear(8, 4, False),
        )
        self.inv_freq = 1.0 / (100 ** (torch.arange(0, 4, 2).float() / 4))

    def rotate(self, x):
        angles = torch.outer(torch.arange(x.shape[2]).float(), self.inv_freq).repeat(1, 2)
        return x * angles.cos() + torch.cat((-x[..., 2:], x[..., :2]), -1) * angles.sin()

    def forward(self, x):
        h = self.embed(x[:, :-1])
        normed = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        q, k, v = (
            w(normed).unflatten(-1, (-1, 4)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
        )
        k, v = self.rotate(k).repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        h = h + F.scaled_dot_product_attention(self.rotate(q), k, v, is_causal=True).transpose(
            1, 2
        ).flatten(2)
        logits = h @ self.embed.weight.T
        return {"loss": F.cross_entropy(logits.transpose(1, 2), x[:, 1:]), "logits": logits}


class Translator(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.embedding, self.generator = (
            nn.Embedding(WORDS, dim, padding_idx=0),
            nn.Linear(dim, WORDS),
        )
        self.transformer = nn.Transformer(dim, 2, 1, 1, 16, dropout=0.0)
        angles = torch.arange(20)[:, None] * torch.exp(
            torch.arange(0, dim, 2) * -math.log(1e4) / dim
        )
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).view(20, 1, dim))

    def embed(self, tokens):
        return self.embedding(tokens.t()) * math.sqrt(8) + self.pe[: tokens.size(1)]

    def forward(self, src, tgt):
        out = self.transformer(
            self.embed(src),
            self.embed(tgt),
            tgt_mask=self.transformer.generate_square_subsequent_mask(tgt.size(1)),
            src_key_padding_mask=src == 0,
            memory_key_padding_mask=src == 0,
        )
        return self.generator(out).permute(1, 2, 0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
        self.words, self.places = nn.Embedding(WORDS, 8), nn.Embedding(8, 8)
        self.encoder, self.out = (
            nn.TransformerEncoder(layer, 1, enable_nested_tensor=False),
            nn.Linear(8, 5),
        )

    def forward(self, x):
        mask = x.ne(0)
        h = self.encoder(
            self.words(x) + self.places(mask.long().cumsum(1)), src_key_padding_mask=~mask
        )
        return self.out((h * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


class AttentiveLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = (
            nn.Embedding(WORDS, 6, padding_idx=0),
            nn.LSTM(6, 4, 2, bidirectional=True),
        )
        self.attention, self.fc = nn.Linear(8, 8), nn.Linear(16, 5)

    def forward(self, text):
        self.lstm.flatten_parameters()
        output, (hidden, _) = self.lstm(self.embedding(text).permute(1, 0, 2))
        output, hidden = output.permute(1, 0, 2), torch.cat((hidden[-2], hidden[-1]), dim=1)
        scores = torch.bmm(torch.tanh(self.attention(output)), hidden.unsqueeze(2)).squeeze(2)
        weights = F.softmax(scores.masked_fill(text == 0, -1e9), dim=1)
        return self.fc(torch.cat([torch.einsum("bt,btd->bd", weights, output), hidden], 1))


class CellDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.encoder = nn.Embedding(WORDS, 4), nn.GRU(4, 6, batch_first=True)
        self.cell, self.out = nn.LSTMCell(4, 6), nn.Linear(6, WORDS)

    def forward(self, src, tgt):
        h = self.encoder(self.embed(src))[1].squeeze(0)
        c, outputs = torch.zeros_like(h), torch.zeros(tgt.shape[1], len(src), WORDS)
        for t in range(tgt.shape[1]):
            h, c = self.cell(self.embed(tgt[:, t]), (h, c))
            outputs[t] = self.out(h)
        return outputs.permute(1, 2, 0)


class TextCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.bag = nn.Embedding(WORDS, 6), nn.EmbeddingBag(WORDS, 3, sparse=True)
        self.convs, self.fc = (
            nn.ModuleList(nn.Conv2d(1, 2, (k, 6)) for k in (2, 3)),
            nn.Linear(7, 5),
        )

    def forward(self, x):
        maps = [F.relu(conv(self.embed(x).unsqueeze(1))).squeeze(3) for conv in self.convs]
        return self.fc(
            torch.cat([*(F.max_pool1d(y, y.size(2)).squeeze(2) for y in maps), self.bag(x)], 1)
        )


class TemporalConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        convs = (nn.Conv1d(3, 3, 3, padding=2 * d, dilation=d) for d in (1, 2))
        self.convs, self.linear = (
            nn.ModuleList(map(nn.utils.parametrizations.weight_norm, convs)),
            nn.Linear(3, 5),
        )

    def forward(self, x):
        for conv in self.convs:
            x = F.relu(x + F.relu(conv(x)[:, :, : -conv.padding[0]].contiguous()))
        return self.linear(x[:, :, -1])


class WaveNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.norm, self.skip = (
            nn.Conv1d(3, 8, 2, dilation=2),
            nn.BatchNorm1d(4),
            nn.Conv1d(4, 5, 1),
        )

    def forward(self, x):
        a, b = self.gates(F.pad(x, (2, 0))).split(4, 1)
        return self.skip(self.norm(a.tanh() * b.sigmoid())).logsumexp(-1)


@dataclass
class Reconstruction:
    output: torch.Tensor
    loss: torch.Tensor


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(7, 8), nn.Softplus(), nn.Linear(8, 4))
        self.decoder = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 7), nn.Sigmoid())

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=-1)
        recon = self.decoder(mu + torch.randn_like(mu) * torch.exp(0.5 * logvar))
        bce = F.binary_cross_entropy(recon, x.sigmoid(), reduction="sum")
        kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
        return Reconstruction(recon, (bce + kld) / x.size(0))


class VectorQuantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode, self.codebook = (
            nn.Linear(7, 6),
            nn.Linear(6, 7),
            nn.Embedding(5, 3),
        )

    def forward(self, x):
        z = self.encode(x).view(-1, 3)
        distances = (
            z.pow(2).sum(1, keepdim=True)
            + self.codebook.weight.pow(2).sum(1)
            - 2 * z @ self.codebook.weight.t()
        )
        codes = self.codebook(distances.argmin(1))
        output = self.decode((z + (codes - z).detach()).view(-1, 6))
        return output, F.mse_loss(output, x) + F.mse_loss(codes, z.detach()) + 0.25 * F.mse_loss(
            z, codes.detach()
        )


class DeepFM(nn.Module):
    def __init__(self, fields=6):
        super().__init__()
        self.offsets = [WORDS * i for i in range(fields)]
        self.linear, self.embedding = (
            nn.Embedding(WORDS * fields, 1),
            nn.Embedding(WORDS * fields, 3),
        )
        self.mlp = nn.Sequential(
            nn.Linear(3 * fields, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)
        )
        self.bias = nn.Parameter(torch.zeros(1))
        nn.init.xavier_uniform_(self.embedding.weight.data)

    def forward(self, x, y):
        x = x + x.new_tensor(self.offsets).unsqueeze(0)
        e = self.embedding(x)
        pairs = 0.5 * (e.sum(dim=1) ** 2 - (e**2).sum(dim=1)).sum(dim=1, keepdim=True)
        logits = (
            self.linear(x).sum(dim=1) + self.bias + pairs + self.mlp(e.view(len(x), -1))
        ).squeeze(1)
        return {
            "logits": logits,
            "loss": F.binary_cross_entropy_with_logits(logits, (y > 2).float(), reduction="none"),
        }


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.a = nn.Parameter(torch.randn(3, 4) / 2), nn.Parameter(torch.randn(8, 1))
        self.out = nn.Linear(4, 5)

    def forward(self, nodes, adjacency):
        adjacency = adjacency + torch.eye(adjacency.size(-1))
        scale = torch.diag_embed(adjacency.sum(-1).pow(-0.5))
        h = F.relu(scale @ adjacency @ scale @ torch.matmul(nodes, self.weight))
        e = F.leaky_relu(h @ self.a[:4] + (h @ self.a[4:]).transpose(1, 2), 0.2)
        attention = F.softmax(torch.where(adjacency > 0, e, -9e15 * torch.ones_like(e)), dim=-1)
        return self.out(F.elu(attention @ h).mean(dim=1))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(7, 4), nn.Parameter(torch.randn(4, 7, 5) / 3)

    def forward(self, x, y):
        logits = self.gate(x)
        best, chosen = logits.topk(2, dim=-1)
        gates = torch.zeros_like(logits).scatter(-1, chosen, best.softmax(-1))
        scores = torch.einsum("be,bi,eio->bo", gates, x, self.experts)
        penalty = 1e-2 * self.experts.square().sum() + 0.1 * logits.logsumexp(-1).square().mean()
        return {"loss": F.cross_entropy(scores, y, label_smoothing=0.1) + penalty, "output": scores}


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(
            nn.Embedding(WORDS, 4), nn.Flatten(), nn.LazyLinear(5), nn.LayerNorm(5)
        )
        self.temperature = nn.Parameter(torch.ones([]))

    def forward(self, src, tgt, y=None):
        a, b = F.normalize(self.tower(torch.cat([src[:, :4], tgt])), dim=-1).chunk(2)
        similarity = (a * b).sum(-1) * self.temperature.exp()
        if y is None:
            return similarity
        is_known = (y > 0).float()
        return ((similarity - y / 4).square() * is_known).sum() / is_known.sum().clamp(min=1)


class PackedTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.tags = nn.Embedding(WORDS, 6, padding_idx=0), nn.Linear(8, 5)
        self.lstm = nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True)

    def forward(self, x, y):
        is_word = x != 0
        packed = pack_padded_sequence(self.embed(x), is_word.sum(1).cpu(), True, False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], True, total_length=x.size(1))
        logits = self.tags(states)
        return {"loss": F.cross_entropy(logits[is_word], y[is_word]), "logits": logits}
