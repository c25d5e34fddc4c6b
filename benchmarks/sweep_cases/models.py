"""Whole models with random weights: a training pass and an evaluation pass of each."""

import copy
from functools import partial

import torch

from . import Case

CLASSIFIERS = [
    "resnet18",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "shufflenet_v2_x0_5",
    "squeezenet1_1",
    "regnet_y_400mf",
    "densenet121",
    "googlenet",
    "convnext_tiny",
    "swin_t",
    "swin_v2_t",
]
SEGMENTERS = ["lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large"]
DETECTORS = [
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "ssdlite320_mobilenet_v3_large",
    "retinanet_resnet50_fpn",
    "fcos_resnet50_fpn",
    "maskrcnn_resnet50_fpn",
    "keypointrcnn_resnet50_fpn",
]
FEW_BOXES = {
    "rpn_post_nms_top_n_train": 4,
    "rpn_post_nms_top_n_test": 2,
    "box_batch_size_per_image": 4,
    "box_score_thresh": 0.0,
}


def _passes(model, call):
    def forward(training, dtype):
        with torch.set_grad_enabled(training):
            return call(copy.deepcopy(model).train(training))

    return [Case("train", partial(forward, True)), Case("eval", partial(forward, False))]


def vision(device, count):
    for name in [*CLASSIFIERS, *SEGMENTERS, "vit", "raft_small"]:
        yield name, partial(_image_model, name, device)
    for name in DETECTORS:
        yield name, partial(_detector, name, device)


def _image_model(name, device):
    from torchvision import models

    inputs = [torch.rand(2, 3, 32, 32, device=device)]
    if name == "vit":
        model = models.VisionTransformer(32, 8, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=32)
    elif name == "raft_small":
        model, inputs = models.get_model(name), [*torch.rand(2, 1, 3, 128, 128, device=device), 1]
    elif name == "googlenet":
        model = models.get_model(name, init_weights=False)
    else:
        model = models.get_model(name, **({"weights_backbone": None} if name in SEGMENTERS else {}))
    return _passes(model.to(device), lambda model: model(*inputs))


def _detector(name, device):
    from torchvision import models

    options = {} if name.startswith("ssd") else {"min_size": 32, "max_size": 32}
    options |= FEW_BOXES if "rcnn" in name else {"score_thresh": 0.0}
    model = models.get_model(name, weights_backbone=None, num_classes=2, **options).to(device)
    images = list(torch.rand(2, 3, 32, 32, device=device))
    target = {
        "boxes": torch.tensor([[2.0, 2.0, 28.0, 30.0]], device=device),
        "labels": torch.ones(1, dtype=torch.int64, device=device),
        "masks": torch.ones(1, 32, 32, dtype=torch.uint8, device=device),
        "keypoints": torch.tensor([[[9.0, 9.0, 1.0]] * 17], device=device),
    }
    return _passes(model, lambda model: model(images, [target, target] if model.training else None))


TEXT_MODELS = {
    "AutoModelForCausalLM": """gpt2 gptj gpt_neox opt bloom falcon llama mistral mixtral qwen2 qwen2_moe
        qwen3_moe olmoe gemma2 phi mamba openai-gpt ctrl xglm""",
    "AutoModelForMaskedLM": """bert distilbert roberta albert electra deberta deberta-v2 mpnet mobilebert
        fnet convbert longformer modernbert""",
    "AutoModelForSeq2SeqLM": "t5 bart pegasus switch_transformers longt5",
}
# Every family's name for each size; a configuration takes those that it knows.
TINY = {
    32: "hidden_size d_model embedding_size intermediate_size ffn_dim d_ff dff hidden_dim encoder_ffn_dim "
    "decoder_ffn_dim word_embed_proj_dim moe_intermediate_size shared_expert_intermediate_size "
    "pooler_hidden_size intra_bottleneck_size true_hidden_size",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers num_attention_heads "
    "num_key_value_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    4: "num_experts num_local_experts attention_window rotary_dim",
    16: "head_dim d_kv",
    64: "vocab_size",
    1: "pad_token_id bos_token_id eos_token_id",
}


def text(device, count):
    for auto_class, families in TEXT_MODELS.items():
        for family in families.split():
            yield family, partial(_text_model, auto_class, family, device)


def _text_model(auto_class, family, device):
    import transformers

    transformers.logging.set_verbosity_error()
    default = transformers.AutoConfig.for_model(family)
    known = {*default.to_dict(), *default.attribute_map}
    sizes = {name: size for size, names in TINY.items() for name in names.split() if name in known}
    config = transformers.AutoConfig.for_model(family, **sizes)
    config.decoder_start_token_id = 1
    model = getattr(transformers, auto_class).from_config(config).to(device)
    tokens = torch.randint(2, 64, (2, 8), device=device)
    mask = torch.ones_like(tokens)
    mask[1, 5:] = 0

    def call(model):
        output = model(input_ids=tokens, attention_mask=mask, labels=tokens)
        return output.loss, output.logits

    return _passes(model, call)
