import pytest
import torch
import torch.nn.functional as F

from priming.imagenet.rae import RaeCodec, RaeSettings, Teacher

CPU = torch.device("cpu")


def test_the_decoder_reads_the_published_layout(hub):
    """Against the decoder's formulas, written out."""
    shapes = {"decoder_embed": (12, 8), "decoder_norm": (12,), "decoder_pred": (12, 12)}
    block = {
        "layernorm_before": (12,),
        "layernorm_after": (12,),
        "intermediate.dense": (20, 12),
        "output.dense": (12, 20),
    }
    block |= {
        f"attention.{x}": (12, 12)
        for x in ("attention.query", "attention.key", "attention.value", "output.dense")
    }
    shapes |= {f"decoder_layers.0.{name}": shape for name, shape in block.items()}
    w = {
        f"{name}.{part}": torch.randn(shape[:n]) / 2
        for name, shape in shapes.items()
        for part, n in (("weight", 2), ("bias", 1))
    }
    w |= {"trainable_cls_token": torch.randn(1, 1, 12), "decoder_pos_embed": torch.randn(1, 10, 12)}
    stats = {"mean": torch.randn(8, 3, 3), "var": torch.rand(8, 3, 3)}
    torch.save(w, hub / "decoder.pt")
    torch.save(stats, hub / "stats.pt")

    def layer(name, x):
        weight, bias = (
            w.get(f"{name}.{p}", w.get(f"decoder_layers.0.{name}.{p}")) for p in ("weight", "bias")
        )
        return F.linear(x, weight, bias) if weight.ndim == 2 else F.layer_norm(x, (12,), weight, bias, 1e-12)

    latent = torch.randn(1, 8, 3, 3)
    x = layer("decoder_embed", (latent * (stats["var"] + 1e-5).sqrt() + stats["mean"])[0].flatten(1).T)
    x = torch.cat([w["trainable_cls_token"][0], x]) + w["decoder_pos_embed"][0]
    q, k, v = (
        layer(f"attention.attention.{p}", layer("layernorm_before", x)).view(10, 2, 6)
        for p in ("query", "key", "value")
    )
    mixed = torch.einsum("hij,jhd->ihd", (torch.einsum("ihd,jhd->hij", q, k) / 6**0.5).softmax(2), v)
    x = x + layer("attention.output.dense", mixed.flatten(1))
    x = x + layer("output.dense", F.gelu(layer("intermediate.dense", layer("layernorm_after", x))))
    image = (
        layer("decoder_pred", layer("decoder_norm", x))[1:]
        .view(3, 3, 2, 2, 3)
        .permute(4, 0, 2, 1, 3)
        .reshape(3, 6, 6)
    )

    codec = RaeCodec(
        RaeSettings(width=8, heads=2, decoder_width=12, decoder_depth=1, decoder_hidden=20), 3, 2
    )
    assert not list(codec.parameters())
    torch.testing.assert_close(codec.decode(latent)[0], image, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("variant", "blocks"), [("k1", [23]), ("k7", range(11, 24, 2)), ("k23", range(1, 24))]
)
def test_the_teacher_averages_its_normed_blocks(variant, blocks):
    teacher, seen = Teacher(RaeSettings(variant=variant, pretrained=False, width=16, heads=2), 2, CPU), []
    for block in teacher.backbone.model.blocks:
        block.gamma_2.data.fill_(30)  # Untrained blocks would all give much the same.
        block.register_forward_hook(lambda _, __, x: seen.append(F.layer_norm(x[:, 5:], (16,))))
    latent = teacher(torch.randn(2, 3, 32, 32))
    wanted = torch.stack([seen[i] for i in blocks]).mean(0) + (variant != "k1") * seen[23].mean(
        1, keepdim=True
    )
    torch.testing.assert_close(latent.flatten(2).mT, wanted)
