"""Two timm models of a few thousand parameters, so that stored runs are small enough to commit."""

from timm.models import ResNet, VisionTransformer, build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.resnet import BasicBlock

default_cfgs = generate_default_cfgs(
    {
        "speck_resnet.untrained": {"input_size": (3, 16, 16), "first_conv": "conv1.0", "classifier": "fc"},
        "speck_vit.untrained": {"input_size": (3, 16, 16), "fixed_input_size": True, "classifier": "head"},
    }
)


@register_model
def speck_resnet(pretrained=False, **options):
    shape = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 12), "stem_width": 4, "stem_type": "deep"}
    return build_model_with_cfg(ResNet, "speck_resnet", pretrained, block=BasicBlock, **shape, **options)


@register_model
def speck_vit(pretrained=False, **options):
    shape = {"patch_size": 4, "embed_dim": 12, "depth": 1, "num_heads": 1}
    return build_model_with_cfg(VisionTransformer, "speck_vit", pretrained, **shape, **options)
