// The chunked form's walks along a sequence: forward with the state S, backward with its gradient
// G. One block for each sequence, value head and slice of value columns.
//
// Columns of the state evolve independently, so a warp keeps 16 of them, transposed, in registers.
// Each product's result is then laid out as the next product's left operand. Warps never exchange
// anything, and the state never passes through shared memory. While a chunk is worked on, the next
// one is copied in.
//
// Defined by the launcher: Half, KEY_SLICES, and STAGES (2, or 1 where shared memory is short).

#include "gated_delta_chunks.cuh"

// One chunk's inputs in shared memory.
struct Stage {
    ChunkTile queries[KEY_SLICES], keys[KEY_SLICES];
    ChunkTile values;  // V going forward, Ō going backward
    ChunkTile inverse, attention;
    Gates gates;
};

// This warp's 16 rows of Sᵀ or Gᵀ.
struct State {
    Sums<SLICE> slices[KEY_SLICES];

    // Calls visit(key index, row, value).
    template <class Visit>
    DEVICE void each(Visit visit) {
        UNROLL for (int slice = 0; slice < KEY_SLICES; ++slice) {
            slices[slice].each([&](Position at, float& value) {
                visit(slice * SLICE + at.column, at.row, value);
            });
        }
    }

    DEVICE void decay(float factor) {
        each([&](int, int, float& value) { value *= factor; });
    }

    // this += left·right
    DEVICE void add(const Operand<CHUNK>& left, const ChunkTile (&right)[KEY_SLICES]) {
        UNROLL for (int slice = 0; slice < KEY_SLICES; ++slice) {
            add_product(slices[slice], left, right[slice]);
        }
    }
};

// A block's share of the work, and the arrays that both walks read.
struct Walk {
    Heads<const Half> query, key, value;
    const Gates* gates;
    const Half *inverses, *attentions;
    const Span* sequences;
    Sizes sizes;

    DEVICE int head() const { return blockIdx.x / slices() % sizes.value_heads; }
    DEVICE int sequence() const { return blockIdx.x / slices() / sizes.value_heads; }
    DEVICE int slices() const { return padded(sizes.value_size) / SLICE; }
    DEVICE int block_column() const { return blockIdx.x % slices() * SLICE; }
    DEVICE int warp_column() const { return block_column() + strip_start(); }

    // The 16 columns of this warp in a chunk's values, or in a state of an array [N, H, K, V].
    DEVICE Window<Half> columns(Heads<Half> array, Span chunk) const {
        return window(array, chunk, head(), sizes.value_size).from(0, warp_column());
    }

    template <class Float>
    DEVICE Window<Float> columns(Float* states) const {
        const Window<Float> whole{states + sizes.state_offset(sequence(), head()),
                                  sizes.value_size, sizes.key_size, sizes.value_size};
        return whole.from(0, warp_column());
    }

    // No array stands for zeros.
    DEVICE State load_state(const float* states) const {
        State state;
        if (!states) return state;
        const auto source = columns(states);
        state.each([&](int k, int v, float& x) { x = source.has(k, v) ? *source.at(k, v) : 0.0f; });
        return state;
    }

    DEVICE void store_state(float* states, State& state) const {
        const auto target = columns(states);
        state.each([&](int k, int v, float x) {
            if (target.has(k, v)) *target.at(k, v) = x;
        });
    }

    DEVICE void fetch(Stage& stage, Span chunk) const {
        const Entry entry(sizes, chunk.first_piece, head());
        const auto queries = window(query, chunk, sizes.key_head(head()), sizes.key_size);
        const auto keys = window(key, chunk, sizes.key_head(head()), sizes.key_size);
        const auto values = window(value, chunk, head(), sizes.value_size);
        UNROLL for (int slice = 0; slice < KEY_SLICES; ++slice) {
            stage.queries[slice].fetch<THREADS>(queries.from(0, slice * SLICE));
            stage.keys[slice].fetch<THREADS>(keys.from(0, slice * SLICE));
        }
        stage.values.fetch<THREADS>(values.from(0, block_column()));
        stage.inverse.fetch<THREADS>(entry.pairs(inverses));
        stage.attention.fetch<THREADS>(entry.pairs(attentions));
        fetch_object(stage.gates, gates[entry.index]);
    }

    // Calls work(stage, chunk) for each chunk of the sequence, once its inputs have arrived.
    template <bool REVERSE, class Work>
    DEVICE void each_chunk(Work work) const {
        const Span whole = sequences[sequence()];
        const int count = (whole.length + CHUNK - 1) / CHUNK;
        const auto chunk = [&](int step) {
            const int n = REVERSE ? count - 1 - step : step;
            return Span{whole.batch, whole.start + n * CHUNK, min(CHUNK, whole.length - n * CHUNK),
                        whole.sequence, whole.first_piece + n};
        };
        pipeline(dynamic_shared<Stage[STAGES]>(), count,
                 [&](Stage& stage, int step) { fetch(stage, chunk(step)); },
                 [&](const Stage& stage, int step) { work(stage, chunk(step)); });
    }
};

// Keeps each chunk's Sᵀ in `states` and Nᵀ in `updates`, unless those are null.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_delta_scan_forward(
    Heads<const Half> query, Heads<const Half> key, Heads<const Half> value, const Gates* gates,
    const Half* inverses, const Half* attentions, const Span* sequences, Sizes sizes,
    float query_scale, const float* initial_state, Heads<Half> output, float* final_state,
    Half* states, Half* updates) {
    const Walk walk{query, key, value, gates, inverses, attentions, sequences, sizes};
    const int column = walk.warp_column();
    State state = walk.load_state(initial_state);

    walk.each_chunk<false>([&](const Stage& stage, Span chunk) {
        const Entry entry(sizes, chunk.first_piece, walk.head());
        const Gates& gate = stage.gates;

        // (KS)ᵀ and (QS)ᵀ
        Sums<CHUNK> error, result;
        UNROLL for (int slice = 0; slice < KEY_SLICES; ++slice) {
            const auto incoming = state.slices[slice].rounded();
            if (states) store(entry.state(states).from(column, slice * SLICE), incoming);
            add_product_with_transpose(error, incoming, stage.keys[slice]);
            add_product_with_transpose(result, incoming, stage.queries[slice]);
        }

        // N = Mβ(V − a·KS)
        auto values = widen(stage.values.transposed_strip(strip_start()));
        error.each_with(values, [&](Position at, float& x, float v) {
            x = gate.beta[at.column] * (v - gate.from_start[at.column] * x);
        });
        Sums<CHUNK> update;
        add_product_with_transpose<LOWER>(update, error.rounded(), stage.inverse);
        const auto rounded_update = update.rounded();
        if (updates) store(entry.tokens(updates).from(column, 0), rounded_update);

        // O = s·a·QS + AN
        result.each([&](Position at, float& x) { x *= query_scale * gate.from_start[at.column]; });
        add_product_with_transpose<LOWER>(result, rounded_update, stage.attention);
        store_transposed(walk.columns(output, chunk), result.rounded());

        // S′ = a_C·S + Kᵀ(zN)
        update.scale_columns(gate.to_end);
        state.decay(gate.across());
        state.add(update.rounded(), stage.keys);
    });
    walk.store_state(final_state, state);
}

// Leaves each chunk's Gᵀ, the gradient of S′, in `state_grads` and Eᵀ in `error_grads`.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_delta_scan_backward(
    Heads<const Half> query, Heads<const Half> key, Heads<const Half> output_grad,
    const Gates* gates, const Half* inverses, const Half* attentions, const Span* sequences,
    Sizes sizes, float query_scale, const float* final_state_grad, Heads<Half> value_grad,
    float* initial_state_grad, Half* state_grads, Half* error_grads) {
    const Walk walk{query, key, output_grad, gates, inverses, attentions, sequences, sizes};
    const int column = walk.warp_column();
    State grad = walk.load_state(final_state_grad);

    walk.each_chunk<true>([&](const Stage& stage, Span chunk) {
        const Entry entry(sizes, chunk.first_piece, walk.head());
        const Gates& gate = stage.gates;

        // N̄ = z·KG + AᵀŌ
        Sums<CHUNK> update_grad;
        UNROLL for (int slice = 0; slice < KEY_SLICES; ++slice) {
            const auto outgoing = grad.slices[slice].rounded();
            store(entry.state(state_grads).from(column, slice * SLICE), outgoing);
            add_product_with_transpose(update_grad, outgoing, stage.keys[slice]);
        }
        update_grad.scale_columns(gate.to_end);
        const auto upstream = stage.values.transposed_strip(strip_start());
        add_product<LOWER>(update_grad, upstream, stage.attention);

        // E = MᵀN̄ and V̄ = βE
        Sums<CHUNK> error_grad;
        add_product<LOWER>(error_grad, update_grad.rounded(), stage.inverse);
        store(entry.tokens(error_grads).from(column, 0), error_grad.rounded());
        error_grad.scale_columns(gate.beta);
        store_transposed(walk.columns(value_grad, chunk), error_grad.rounded());

        // G ← a_C·G + Qᵀ(s·a·Ō) − Kᵀ(a·V̄)
        auto reading_grad = widen(upstream);
        reading_grad.each_with(error_grad, [&](Position at, float& of_query, float& of_key) {
            of_query *= query_scale * gate.from_start[at.column];
            of_key *= -gate.from_start[at.column];
        });
        grad.decay(gate.across());
        grad.add(reading_grad.rounded(), stage.queries);
        grad.add(error_grad.rounded(), stage.keys);
    });
    walk.store_state(initial_state_grad, grad);
}
