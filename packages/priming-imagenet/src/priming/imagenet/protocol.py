"""The paper's ImageNet evaluation: its encoders, and their published statistics at 256 px."""

from statistics import fmean

from priming.core.downloads import Download
from priming.core.evaluation.judges import Judge, Metric, Scores, View
from priming.core.features.encoders import EncoderSettings

RESOLUTION = 256
AUTHORS = "jaykim1102/priming"
"""It was private when it was announced, and may need a login."""
FID_STATISTICS = Download(
    "https://raw.githubusercontent.com/LTH14/JiT/cbc743a2ada5e9762697da2c83f8c4f8379e8c17/fid_stats",
    "jit_in256_stats.npz",
    33_600_000,
)
FID_FEATURES = Download(
    AUTHORS,
    "data/prc/VIRTUAL_imagenet256_labeled_inception.pt",
    81_900_000,
    "3b32afa31a7b962bdbc08d7f1dbc01bb35ccf19a",
    gated=True,
)


def _judge(short: str, name: str, size: int | None, file: str | None = None) -> Judge:
    file = file or f"{name.replace('.', '_')}_in256_t{size}"
    statistics = Download(
        AUTHORS,
        f"assets/fid_stats/{file}_stats.npz",
        None,
        "e2065caa4809c4b0105f454deba06339a62e5dfd",
        gated=True,
    )
    # FDr's ConvNeXt feature is the mean over positions, before the head's norm.
    read = {"layers": (3,), "readouts": ("mean",)} if short == "convnext" else {}
    encoder = EncoderSettings.model_validate({"name": name, "size": size, **read})
    return Judge(f"fd_{short}", View(encoder, levels=0, bf16=True), published=(statistics,))


FDR = {
    _judge("inception", "inception", None, "guided_diffusion"): 1.68,
    _judge("siglip", "vit_so400m_patch16_siglip_256.v2_webli", 224): 0.60,
    _judge("mae", "vit_large_patch16_224.mae", 224): 0.04,
    _judge("dinov2", "vit_large_patch14_dinov2.lvd142m", 256): 14.19,
    _judge("clip", "vit_large_patch14_clip_224.openai", 256): 5.60,
    _judge("convnext", "convnextv2_base.fcmae_ft_in22k_in1k", 224, "convnext_in256_t224"): 56.87,
}
"""Each distance is divided by that of the validation set."""
NO_FDR = Metric(
    [], absent="FDr is left out: it is defined by the published statistics of ImageNet at 256 px."
)


def published_judge(encoder: EncoderSettings) -> Judge | None:
    """The judge whose statistics are of this very encoder."""
    plain = encoder.model_copy(update={"weight": 1, "fp32": False})
    return next((judge for judge in FDR if judge.encoder == plain), None)


def on_imagenet(metrics: dict[str, Metric], own_stats: bool) -> dict[str, Metric]:
    """The common metrics with published statistics where there are any, and FDr."""
    (fd,), (fid,) = metrics["fd"].judges, metrics["fid"].judges
    if same := published_judge(fd.encoder):
        # The published view shares its pass with FDr. A file from `stats` has the usual one.
        fd = fd._replace(published=same.published) if own_stats else same._replace(name="fd")
    if fid.name == "fid":
        fid = fid._replace(published=(FID_STATISTICS, FID_FEATURES))
    return {"fd": Metric([fd]), "fid": Metric([fid]), "fdr": Metric(list(FDR), _ratios)}


def _ratios(scores: Scores) -> Scores:
    ratios = {judge.name: scores[judge.name] / divisor for judge, divisor in FDR.items()}
    return {
        "fdr5": fmean(x for name, x in ratios.items() if name != "fd_convnext"),
        "fdr6": fmean(ratios.values()),
    }
