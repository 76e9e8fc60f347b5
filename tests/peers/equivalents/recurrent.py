"""PyTorch's own modules, whose input projection is set to the identity."""

import torch
from torch import nn


def _call(kind, suffix, gates, state, weight, bias, **options):
    width = gates.shape[-1]
    zeros = gates.new_zeros(width)
    weights = {
        "weight_ih": torch.eye(width, dtype=gates.dtype),
        "weight_hh": weight,
        "bias_ih": zeros,
        "bias_hh": zeros if bias is None else bias,
    }
    module = kind(width, weight.shape[1], dtype=gates.dtype, **options)
    named = {name + suffix: value for name, value in weights.items()}
    return torch.func.functional_call(module, named, (gates, state))


def _scan(kind, gates, weight, bias, h0):
    state = None if h0 is None else h0[None]
    return _call(kind, "_l0", gates, state, weight, bias, batch_first=True)[0]


def rnn_cell(gates_i, hidden, weight_hh, bias_hh=None):
    return _call(nn.RNNCell, "", gates_i, hidden, weight_hh, bias_hh)


def gru_cell(gates_i, hidden, weight_hh, bias_hh=None):
    return _call(nn.GRUCell, "", gates_i, hidden, weight_hh, bias_hh)


def rnn_scan(gates_i, weight_hh, bias_hh=None, h0=None):
    return _scan(nn.RNN, gates_i, weight_hh, bias_hh, h0)


def gru_scan(gates_i, weight_hh, bias_hh=None, h0=None):
    return _scan(nn.GRU, gates_i, weight_hh, bias_hh, h0)


def lstm_scan(gates_i, weight_hh, bias_hh=None, h0=None, c0=None):
    zeros = gates_i.new_zeros(len(gates_i), weight_hh.shape[1])
    first = tuple((zeros if state is None else state)[None] for state in (h0, c0))
    states, (_, cell) = _call(nn.LSTM, "_l0", gates_i, first, weight_hh, bias_hh, batch_first=True)
    return {"states": states, "cell": cell[0]}
