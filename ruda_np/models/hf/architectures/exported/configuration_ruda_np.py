"""The config of a decoder that ruda_np exported. Its keys are the fields of `DecoderConfig`."""

from transformers import PreTrainedConfig


class RudaNpConfig(PreTrainedConfig):
    model_type = "ruda_np"

    # config.json leaves these out where they have these values.
    global_layers = nope_layers = post_norm_layers = ()
    has_mlp = has_shared_expert = True
    linear_allow_neg_eigval = qk_norm_across_heads = residual_in_fp32 = train_padding_row = False
    linear_norm_eps = sliding_window = None

    # A plain attribute, where transformers has an alias of its own rotary settings.
    rope_scaling = None

    def __init__(self, layer_types=(), rope_scaling=None, **settings):
        super().__init__(**settings)
        self.layer_types, self.rope_scaling = list(layer_types), rope_scaling

    @property
    def num_hidden_layers(self):
        return len(self.layer_types)

    def validate(self):
        """ruda_np has checked the settings. transformers would refuse layer types like "kda"."""
