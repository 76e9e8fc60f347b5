// The short causal convolution: z_t = bias + Σ_k weight_k·x_{t − HISTORY + k}, y = silu(z) or z.
// Inputs before a sequence come from its state [HISTORY, C], or are zero if that is null.
//
// A thread slides a window along one piece of a sequence, for VECTOR channels. Blocks along x are
// pieces, of which an empty sequence has one; along y, shares of the channels.
//
// Defined by the launcher: Stored, Weight, TAPS and VECTOR.

#include "common.cuh"

constexpr int HISTORY = TAPS - 1;

using Vector = Floats<VECTOR>;

// Oldest first.
struct Window {
    Vector taps[TAPS] = {};

    DEVICE void push(const Vector& newest) {
        UNROLL for (int k = 0; k < HISTORY; ++k) taps[k] = taps[k + 1];
        taps[HISTORY] = newest;
    }
};

// Times count from the start of the sequence.
struct Walk {
    Rows<const Stored> x;
    const Stored* state;
    Span piece, sequence;
    int channels, channel;
    int first = piece.start - sequence.start, stop = first + piece.length;
    Window weights = {};
    Vector biases = {};

    DEVICE void load_parameters(const Weight* weight, const Weight* bias) {
        UNROLL for (int i = 0; i < VECTOR; ++i) {
            UNROLL for (int k = 0; k < TAPS; ++k) {
                weights.taps[k][i] = widen(weight[Index(channel + i) * TAPS + k]);
            }
            if (bias) biases[i] = widen(bias[channel + i]);
        }
    }

    template <class Element>
    DEVICE Element* at(Rows<Element> array, int t) const {
        return array[sequence.start + t] + channel;
    }

    template <class Element>
    DEVICE Element* in_state(Element* states, int slot) const {
        return states + (Index(piece.sequence) * HISTORY + slot) * channels + channel;
    }

    DEVICE Vector input(int t) const {
        if (t >= 0) return load<VECTOR>(at(x, t));
        return state ? load<VECTOR>(in_state(state, HISTORY + t)) : Vector{};
    }

    DEVICE Window inputs_before_piece() const {
        Window inputs;
        UNROLL for (int k = 0; k < HISTORY; ++k) inputs.push(input(first - HISTORY + k));
        return inputs;
    }

    DEVICE Vector convolve(const Window& inputs) const {
        Vector z = biases;
        UNROLL for (int k = 0; k < TAPS; ++k) z = z + weights.taps[k] * inputs.taps[k];
        return z;
    }
};

DEVICE int first_channel() { return (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR; }

extern "C" __global__ void short_conv_forward(
    Rows<const Stored> x, const Weight* weight, const Weight* bias, const Stored* state,
    const Span* sequences, const Span* pieces, int channels, bool with_silu, Rows<Stored> y,
    Stored* final_state) {
    if (first_channel() >= channels) return;
    const Span piece = pieces[blockIdx.x];
    Walk walk{x, state, piece, sequences[piece.sequence], channels, first_channel()};
    walk.load_parameters(weight, bias);

    Window inputs = walk.inputs_before_piece();
    for (int t = walk.first; t < walk.stop; ++t) {
        inputs.push(walk.input(t));
        const Vector z = walk.convolve(inputs);
        store(walk.at(y, t), with_silu ? silu(z) : z);
    }
    if (walk.stop < walk.sequence.length) return;
    UNROLL for (int k = 0; k < HISTORY; ++k) {
        store(walk.in_state(final_state, k), inputs.taps[k + 1]);
    }
}

// An input's gradient is complete HISTORY steps later, so the walk goes that far beyond its piece.
// `terms` [pieces, TAPS + 1, C] gets each piece's part of dweight and of dbias.
extern "C" __global__ void short_conv_backward(
    Rows<const Stored> grad, const Stored* final_grad, Rows<const Stored> x, const Weight* weight,
    const Weight* bias, const Stored* state, const Span* sequences, const Span* pieces,
    int channels, bool with_silu, Rows<Stored> dx, Stored* dstate, float* terms) {
    if (first_channel() >= channels) return;
    const Span piece = pieces[blockIdx.x];
    Walk walk{x, state, piece, sequences[piece.sequence], channels, first_channel()};
    walk.load_parameters(weight, bias);

    Window inputs = walk.inputs_before_piece(), dinputs, dweights;
    Vector dbias = {};
    for (int t = walk.first; t < walk.stop + HISTORY; ++t) {
        dinputs.push({});
        if (t < walk.sequence.length) {
            inputs.push(walk.input(t));
            Vector dz = load<VECTOR>(walk.at(grad, t));
            if (with_silu) dz = dz * silu_slope(walk.convolve(inputs));
            UNROLL for (int k = 0; k < TAPS; ++k) {
                dinputs.taps[k] = dinputs.taps[k] + dz * walk.weights.taps[k];
                if (t < walk.stop) dweights.taps[k] = dweights.taps[k] + dz * inputs.taps[k];
            }
            if (t < walk.stop) dbias = dbias + dz;
        }

        const int oldest = t - HISTORY, final_slot = t - walk.sequence.length;
        Vector complete = dinputs.taps[0];
        if (final_grad && final_slot >= 0) {
            complete = complete + load<VECTOR>(walk.in_state(final_grad, final_slot));
        }
        if (oldest >= walk.first) store(walk.at(dx, oldest), complete);
        if (oldest < 0 && walk.first == 0 && dstate) store(walk.in_state(dstate, t), complete);
    }

    float* own_terms = terms + Index(blockIdx.x) * (TAPS + 1) * channels + walk.channel;
    UNROLL for (int k = 0; k < TAPS; ++k) store(own_terms + k * channels, dweights.taps[k]);
    store(own_terms + TAPS * channels, dbias);
}
