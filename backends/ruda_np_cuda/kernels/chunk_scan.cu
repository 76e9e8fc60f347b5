// The chunked form's walks along a sequence: forward with the state S, backward with its gradient
// G. One block for each stretch, value head and slice of value columns. chunks.cuh names the terms.
//
// Columns of the state evolve independently, so a warp keeps 16 of them, transposed, in registers.
// Each product's result is then laid out as the next product's left operand. Warps never exchange
// anything, and the state never passes through shared memory. While a chunk is worked on, the next
// one is copied in.
//
// Defined by the launcher: Half, KEY_SLICES, STAGES (2, or 1 where shared memory is short),
// CORRECTS, which is 1 for the gated delta rule and 0 where N = V, and BY_CHANNEL, which is 1 for
// KDA. Then `query`, `key` and `writing` are a ⊙ Q, a ⊙ K and z ⊙ K, and `totals` has a_C.

#include "chunks.cuh"
#include "chunk_stretches.cuh"

constexpr int KEYS = KEY_SLICES * SLICE;

using Totals = Packed<float, BY_CHANNEL ? KEYS : 4>;
constexpr int PROBING = 0, WRITING = BY_CHANNEL;

// One chunk's inputs in shared memory: those that change the state,
struct WritingStage {
    ChunkTile keys[WRITING + 1][KEY_SLICES];
    ChunkTile values;  // V going forward, Ō going backward
    Triangle inverse;
    Gates gates;
    Totals totals;
};

// and those that read it.
struct Stage : WritingStage {
    ChunkTile queries[KEY_SLICES];
    Triangle attention;
};

struct RoundedState {
    Operand<SLICE> slices[KEY_SLICES];

    // this·rightᵀ
    DEVICE Sums<CHUNK> times(const ChunkTile (&right)[KEY_SLICES]) const {
        Sums<CHUNK> sums;
        UNROLL for (int i = 0; i < KEY_SLICES; ++i) {
            add_product_with_transpose(sums, slices[i], right[i]);
        }
        return sums;
    }

    DEVICE void keep(Blocked<Half> target) const {
        UNROLL for (int i = 0; i < KEY_SLICES; ++i) store(target.from(0, i * SLICE), slices[i]);
    }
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

    // From and to the warp's columns of S or G.
    template <class Float>
    DEVICE void load(Window<Float> source) {
        each([&](int k, int v, float& x) { x = source.has(k, v) ? *source.at(k, v) : 0.0f; });
    }

    DEVICE void store(Window<float> target) {
        each([&](int k, int v, float x) {
            if (target.has(k, v)) *target.at(k, v) = x;
        });
    }

    DEVICE RoundedState rounded() const {
        RoundedState state;
        UNROLL for (int i = 0; i < KEY_SLICES; ++i) state.slices[i] = slices[i].rounded();
        return state;
    }

    // By a_C.
    DEVICE void decay(const WritingStage& stage) {
        const float of_head = stage.gates.log_decays.total();
        each([&](int k, int, float& x) { x *= BY_CHANNEL ? stage.totals.items[k] : of_head; });
    }

    // this += left·right
    DEVICE void add(const Operand<CHUNK>& left, const ChunkTile (&right)[KEY_SLICES]) {
        UNROLL for (int i = 0; i < KEY_SLICES; ++i) add_product(slices[i], left, right[i]);
    }
};

// A block's share of the work, and the arrays that all walks read. What a step needs of their
// addresses is worked out once: no other warp would hide the time.
struct Walk {
    Heads<const Half> query, key, writing, value;
    const Gates* gates;
    const float* totals;
    const Triangle *inverses, *attentions;
    const Span *stretches, *sequences;
    Sizes sizes;
    int slices = padded(sizes.value_size) / SLICE;

    int head = blockIdx.x / slices % sizes.value_heads;
    int block_column = blockIdx.x % slices * SLICE, warp_column = block_column + strip_start();
    Stretch stretch{stretches, sequences, int(blockIdx.x / slices / sizes.value_heads)};
    int first_chunk = stretch.whole.first_piece + (stretch.own.start - stretch.whole.start) / CHUNK;
    Window<const Half> queries = window(query, stretch.own, sizes.key_head(head), sizes.key_size);
    Window<const Half> keys = window(key, stretch.own, sizes.key_head(head), sizes.key_size);
    Window<const Half> written = window(writing, stretch.own, head, sizes.key_size);
    Window<const Half> values = window(value, stretch.own, head, sizes.value_size);

    DEVICE Entry entry(int chunk) const { return Entry(sizes, first_chunk + chunk, head); }

    // The 16 columns of this warp in the stretch's values,
    DEVICE Window<Half> columns(Heads<Half> array) const {
        return window(array, stretch.own, head, sizes.value_size).from(0, warp_column);
    }

    // in the state of its sequence, of an array [N, H, K, V],
    template <class Float>
    DEVICE Window<Float> of_sequence(Float* states) const {
        const Window<Float> whole{states + sizes.state_offset(stretch.own.sequence, head),
                                  sizes.value_size, sizes.key_size, sizes.value_size};
        return whole.from(0, warp_column);
    }

    // and in the incoming state of a stretch, of a padded array [stretches, H, K, V].
    template <class Float>
    DEVICE Window<Float> of_stretch(Float* carried, int number) const {
        const int width = padded(sizes.value_size);
        const Index offset = (Index(number) * sizes.value_heads + head) * KEYS * width;
        return {carried + offset + warp_column, width, KEYS, STRIP};
    }

    // No array stands for zeros.
    DEVICE State incoming(int direction, const float* given, const float* carried) const {
        State state;
        const bool opens = stretch.opens(direction);
        if (opens ? given : carried) {
            state.load(opens ? of_sequence(given) : of_stretch(carried, stretch.number));
        }
        return state;
    }

    DEVICE void fetch(WritingStage& stage, int chunk) const {
        fetch_slices(stage.keys[PROBING], keys.from(chunk * CHUNK, 0));
        if constexpr (BY_CHANNEL) {
            fetch_slices(stage.keys[WRITING], written.from(chunk * CHUNK, 0));
            fetch_whole(stage.totals, reinterpret_cast<const Totals*>(totals)[entry(chunk).index]);
        }
        stage.values.fetch<THREADS>(values.from(chunk * CHUNK, block_column));
        if (CORRECTS) fetch_whole(stage.inverse, inverses[entry(chunk).index]);
        fetch_whole(stage.gates, gates[entry(chunk).index]);
    }

    DEVICE void fetch(Stage& stage, int chunk) const {
        fetch(static_cast<WritingStage&>(stage), chunk);
        fetch_slices(stage.queries, queries.from(chunk * CHUNK, 0));
        fetch_whole(stage.attention, attentions[entry(chunk).index]);
    }

    // Calls work(stage, chunk) for each chunk of the stretch, once its inputs have arrived.
    template <class Inputs, class Work>
    DEVICE void each_chunk(int direction, Work work) const {
        const int count = (stretch.own.length + CHUNK - 1) / CHUNK;
        const auto chunk = [&](int step) { return direction == FORWARD ? step : count - 1 - step; };
        pipeline(dynamic_shared<Inputs[STAGES]>(), count,
                 [&](Inputs& stage, int step) { fetch(stage, chunk(step)); },
                 [&](const Inputs& stage, int step) { work(stage, chunk(step)); });
    }
};

// ---- Forward -----------------------------------------------------------------------------------

// Nᵀ
DEVICE Sums<CHUNK> updates_of(const RoundedState& state, const WritingStage& stage) {
    auto values = widen(stage.values.transposed_strip(strip_start()));
    if constexpr (!CORRECTS) return values;

    Sums<CHUNK> error = state.times(stage.keys[PROBING]), update;
    error.each_with(values, [&](Position at, float& x, float v) {
        x = stage.gates.beta[at.column] * (v - stage.gates.probing[at.column] * x);
    });
    add_product_with_transpose(update, error.rounded(), stage.inverse);
    return update;
}

// S′ = a_C·S + Kᵀ(κz·N)
DEVICE void write(State& state, Sums<CHUNK> update, const WritingStage& stage) {
    update.scale_columns(stage.gates.writing);
    state.decay(stage);
    state.add(update.rounded(), stage.keys[WRITING]);
}

// Keeps each chunk's Sᵀ in `states` and Nᵀ in `updates`, unless those are null.
extern "C" __global__ void __launch_bounds__(THREADS, 1) chunk_scan_forward(
    Heads<const Half> query, Heads<const Half> key, Heads<const Half> writing,
    Heads<const Half> value, const Gates* gates, const float* totals, const Triangle* inverses,
    const Triangle* attentions, const Span* stretches, const Span* sequences, Sizes sizes,
    const float* initial_state, const float* carried, Heads<Half> output, float* final_state,
    Half* states, Half* updates) {
    const Walk walk{query, key, writing, value, gates, totals, inverses, attentions, stretches,
                    sequences, sizes};
    const int column = walk.warp_column;
    const Window<Half> outputs = walk.columns(output);
    State state = walk.incoming(FORWARD, initial_state, carried);

    walk.each_chunk<Stage>(FORWARD, [&](const Stage& stage, int chunk) {
        const RoundedState incoming = state.rounded();
        if (states) incoming.keep(walk.entry(chunk).state(states).from(column, 0));
        Sums<CHUNK> result = incoming.times(stage.queries);
        const Sums<CHUNK> update = updates_of(incoming, stage);
        const auto rounded_update = update.rounded();
        if (updates) store(walk.entry(chunk).tokens(updates).from(column, 0), rounded_update);

        // O = σa·QS + AN
        result.scale_columns(stage.gates.reading);
        add_product_with_transpose(result, rounded_update, stage.attention);
        store_transposed(outputs.from(chunk * CHUNK, 0), result.rounded());
        write(state, update, stage);
    });
    if (walk.stretch.closes(FORWARD)) state.store(walk.of_sequence(final_state));
}

// B is what a stretch makes of a zero state, and T what it makes of the identity with zero values.
// With CORRECTS, KEY_SLICES more blocks for each stretch and head take the columns of T. The first
// stretch of a sequence starts from the true state, and needs no T.
extern "C" __global__ void __launch_bounds__(THREADS) chunk_summaries_forward(
    Heads<const Half> key, Heads<const Half> writing, Heads<const Half> value, const Gates* gates,
    const float* totals, const Triangle* inverses, const Span* stretches, const Span* sequences,
    Sizes sizes, const float* initial_state, float* carried, float* transitions) {
    const int width = padded(sizes.value_size);
    const Walk walk{{}, key, writing, value, gates, totals, inverses, nullptr, stretches,
                    sequences, sizes, width / SLICE + CORRECTS * KEY_SLICES};
    const int column = walk.warp_column - width;  // of T, unless negative
    if (walk.stretch.closes(FORWARD) || (column >= 0 && walk.stretch.opens(FORWARD))) return;

    State state = walk.incoming(FORWARD, initial_state, nullptr);
    if (column >= 0) state.each([&](int k, int v, float& x) { x = k == column + v; });
    float decay = 1.0f;
    walk.each_chunk<WritingStage>(FORWARD, [&](const WritingStage& stage, int) {
        write(state, updates_of(state.rounded(), stage), stage);
        decay *= stage.gates.log_decays.total();
    });

    const int number = walk.stretch.number;
    const Index entry = Index(number) * sizes.value_heads + walk.head;
    if (column < 0) {
        state.store(walk.of_stretch(carried, number + 1));
        if (!CORRECTS && walk.block_column == 0 && threadIdx.x == 0) transitions[entry] = decay;
    } else {
        float* matrices = transitions + 2 * entry * KEYS * KEYS;
        state.each([&](int k, int v, float x) {
            matrices[k * KEYS + column + v] = matrices[(KEYS + column + v) * KEYS + k] = x;
        });
    }
}

// ---- Backward ----------------------------------------------------------------------------------

// Eᵀ = (MᵀN̄)ᵀ, with N̄ = κz·KG + AᵀŌ.
DEVICE Sums<CHUNK> error_grads_of(const RoundedState& grad, const Stage& stage) {
    Sums<CHUNK> update_grad = grad.times(stage.keys[WRITING]), error_grad;
    update_grad.scale_columns(stage.gates.writing);
    add_product(update_grad, stage.values.transposed_strip(strip_start()), stage.attention);
    if constexpr (!CORRECTS) return update_grad;

    add_product(error_grad, update_grad.rounded(), stage.inverse);
    return error_grad;
}

// G ← a_C·G + Qᵀ(σa·Ō), and with CORRECTS − Kᵀ(κa·βE).
DEVICE void step_back(State& grad, Sums<CHUNK> error_grad, const Stage& stage) {
    const Gates& gate = stage.gates;
    auto upstream = widen(stage.values.transposed_strip(strip_start()));
    upstream.scale_columns(gate.reading);
    grad.decay(stage);
    grad.add(upstream.rounded(), stage.queries);
    if constexpr (CORRECTS) {
        error_grad.scale_columns(gate.beta);
        error_grad.each([&](Position at, float& x) { x *= -gate.probing[at.column]; });
        grad.add(error_grad.rounded(), stage.keys[PROBING]);
    }
}

// Leaves each chunk's Gᵀ, the gradient of S′, in `state_grads`, and with CORRECTS Eᵀ in
// `error_grads`. `initial_state_grad` may be null.
extern "C" __global__ void __launch_bounds__(THREADS, 1) chunk_scan_backward(
    Heads<const Half> query, Heads<const Half> key, Heads<const Half> writing,
    Heads<const Half> output_grad, const Gates* gates, const float* totals,
    const Triangle* inverses, const Triangle* attentions, const Span* stretches,
    const Span* sequences, Sizes sizes, const float* final_state_grad, const float* carried,
    Heads<Half> value_grad, float* initial_state_grad, Half* state_grads, Half* error_grads) {
    const Walk walk{query, key, writing, output_grad, gates, totals, inverses, attentions,
                    stretches, sequences, sizes};
    const int column = walk.warp_column;
    const Window<Half> value_grads = walk.columns(value_grad);
    State grad = walk.incoming(BACKWARD, final_state_grad, carried);

    walk.each_chunk<Stage>(BACKWARD, [&](const Stage& stage, int chunk) {
        const RoundedState outgoing = grad.rounded();
        outgoing.keep(walk.entry(chunk).state(state_grads).from(column, 0));
        const Sums<CHUNK> error_grad = error_grads_of(outgoing, stage);
        Sums<CHUNK> of_values = error_grad;
        if constexpr (CORRECTS) {
            store(walk.entry(chunk).tokens(error_grads).from(column, 0), error_grad.rounded());
            of_values.scale_columns(stage.gates.beta);  // V̄ = βE
        }
        store_transposed(value_grads.from(chunk * CHUNK, 0), of_values.rounded());
        step_back(grad, error_grad, stage);
    });
    if (initial_state_grad && walk.stretch.closes(BACKWARD)) {
        grad.store(walk.of_sequence(initial_state_grad));
    }
}

// What a stretch's own outputs add to the gradient of its incoming state. The last stretch of a
// sequence starts from the true gradient.
extern "C" __global__ void __launch_bounds__(THREADS, 1) chunk_summaries_backward(
    Heads<const Half> query, Heads<const Half> key, Heads<const Half> writing,
    Heads<const Half> output_grad, const Gates* gates, const float* totals,
    const Triangle* inverses, const Triangle* attentions, const Span* stretches,
    const Span* sequences, Sizes sizes, const float* final_state_grad, float* carried) {
    const Walk walk{query, key, writing, output_grad, gates, totals, inverses, attentions,
                    stretches, sequences, sizes};
    if (walk.stretch.closes(BACKWARD)) return;

    State grad = walk.incoming(BACKWARD, final_state_grad, nullptr);
    walk.each_chunk<Stage>(BACKWARD, [&](const Stage& stage, int) {
        step_back(grad, CORRECTS ? error_grads_of(grad.rounded(), stage) : Sums<CHUNK>{}, stage);
    });
    grad.store(walk.of_stretch(carried, walk.stretch.number - 1));
}
