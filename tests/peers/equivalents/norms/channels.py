from torch.nn import functional as F

DIFFERENT = {("batch_norm2d", "one_value"): "PyTorch raises"}


def channel_norm(x, weight, bias=None, eps=1e-5, relu=False):
    y = F.layer_norm(x.mT, weight.shape, weight, bias, eps).mT
    return F.relu(y) if relu else y


def batch_norm2d(
    x,
    weight,
    bias,
    running_mean=None,
    running_var=None,
    training=True,
    momentum=0.1,
    eps=1e-5,
    unbiased_running_var=False,
):
    return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    return F.group_norm(x, num_groups, weight, bias, eps)
