// The short causal convolution: z_t = bias + Σ_k weight_k·x_{t − HISTORY + k}, y = silu(z) or z.
// Inputs before a sequence come from its state [HISTORY, C], or are zero if that is null.
//
// A thread slides a window along one piece of a sequence, for VECTOR channels. Blocks along x are
// pieces, of which an empty sequence has one; along y, shares of the channels.
//
// Defined by the launcher: Stored, Weight, TAPS and VECTOR.

#include "common.cuh"

constexpr int HISTORY = TAPS - 1;
constexpr int AHEAD = 4;  // tokens that a thread loads at once; one at a time leaves memory idle

using Vector = Floats<VECTOR>;

// Oldest first.
struct Window {
    Vector taps[TAPS] = {};

    DEVICE void push(const Vector& newest) {
        UNROLL for (int k = 0; k < HISTORY; ++k) taps[k] = taps[k + 1];
        taps[HISTORY] = newest;
    }
};

struct Tokens {
    Packed<Stored, VECTOR> items[AHEAD];

    DEVICE Vector operator[](int i) const { return widen(items[i]); }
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

    // From time t ≥ 0 on. The last token of the sequence stands in for those beyond it.
    DEVICE Tokens tokens(Rows<const Stored> array, int t) const {
        Tokens read;
        UNROLL for (int i = 0; i < AHEAD; ++i) {
            read.items[i] = load_stored<VECTOR>(at(array, min(t + i, sequence.length - 1)));
        }
        return read;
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
    for (int start = walk.first; start < walk.stop; start += AHEAD) {
        const Tokens newest = walk.tokens(x, start);
        UNROLL for (int i = 0; i < AHEAD; ++i) {
            if (start + i >= walk.stop) break;
            inputs.push(newest[i]);
            const auto activate = [&](float z) { return with_silu ? z * sigmoid(z) : z; };
            store(walk.at(y, start + i), map(activate, walk.convolve(inputs)));
        }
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
    const auto step = [&](int t, const Vector& input, Vector dz) {
        dinputs.push({});
        if (t < walk.sequence.length) {
            inputs.push(input);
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
    };
    for (int start = walk.first; start < walk.stop + HISTORY; start += AHEAD) {
        Tokens newest = {}, upstream = {};
        if (walk.sequence.length > 0) {
            newest = walk.tokens(x, start), upstream = walk.tokens(grad, start);
        }
        UNROLL for (int i = 0; i < AHEAD; ++i) {
            if (start + i < walk.stop + HISTORY) step(start + i, newest[i], upstream[i]);
        }
    }

    float* own_terms = terms + Index(blockIdx.x) * (TAPS + 1) * channels + walk.channel;
    UNROLL for (int k = 0; k < TAPS; ++k) store(own_terms + k * channels, dweights.taps[k]);
    store(own_terms + TAPS * channels, dbias);
}
