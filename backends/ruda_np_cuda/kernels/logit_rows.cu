// Cross entropy and KL divergence on one rank's columns of the logits z. A block takes one row.
// Only the first `classes` columns are real. The portable kernels give the formulas in full.
//
// Defined by the launcher: Stored, Target, Result and VECTOR.

#include "common.cuh"

constexpr int MAX_THREADS = 512;
constexpr int AHEAD = VECTOR > 4 ? 2 : 4;  // loads that a thread has under way at once

using Vector = Floats<VECTOR>;

// What the targets hold: the a of a cross entropy, or the masses m of a KL divergence, or log m.
enum TargetKind { COEFFICIENTS, MASSES, LOG_MASSES };

// A factor of 0 selects: the product is 0 even if the value is NaN.
DEVICE float times(float factor, float value) { return factor == 0.0f ? 0.0f : factor * value; }

DEVICE float reference_level(float peak) { return peak == -infinity() ? 0.0f : peak; }
DEVICE float mass_of(float target, int kind) { return kind == LOG_MASSES ? expf(target) : target; }

// Calls visit(first column) for this thread's vectors among `count` columns.
template <class Visit>
DEVICE void each_vector(int count, Visit visit) {
    const int step = blockDim.x * VECTOR;
    for (int first = threadIdx.x * VECTOR; first < count; first += step) visit(first);
}

// Row k of statistics [n, R].
DEVICE void report(double* statistics, int k, float value) {
    if (threadIdx.x == 0) statistics[Index(k) * gridDim.x + blockIdx.x] = value;
}

struct Softmax {
    float peak, total;  // Σ exp(z − peak)
};

// In one pass: a thread rescales its sum whenever its peak rises.
DEVICE Softmax measure(const Stored* row, int classes) {
    const int step = blockDim.x * VECTOR;
    float own_peak = -infinity(), total = 0.0f;
    for (int start = threadIdx.x * VECTOR; start < classes; start += AHEAD * step) {
        Floats<AHEAD * VECTOR> z;
        UNROLL for (int k = 0; k < AHEAD; ++k) {
            const int first = start + k * step;
            const Vector read = load<VECTOR>(row + (first < classes ? first : start));
            UNROLL for (int i = 0; i < VECTOR; ++i) {
                z[k * VECTOR + i] = first + i < classes ? read[i] : -infinity();
            }
        }
        const float earlier_peak = own_peak;
        UNROLL for (int i = 0; i < AHEAD * VECTOR; ++i) own_peak = maximum(own_peak, z[i]);
        const float level = reference_level(own_peak);
        total = total * expf(earlier_peak - level) +
                sum(map([&](float logit) { return expf(logit - level); }, z));
    }
    const float peak = block_max(own_peak);
    return {peak, block_sum(total * expf(own_peak - reference_level(peak)))};
}

// [4, R]: peak, Σ exp(z − peak), Σ m and Σ m·(log m + peak − z). Coefficients have no log m.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) row_statistics(
    Rows<const Stored> logits, Rows<const Target> targets, int kind, int classes,
    double* statistics) {
    const Stored* row = logits[blockIdx.x];
    const Softmax softmax = measure(row, classes);
    const float level = reference_level(softmax.peak);
    report(statistics, 0, softmax.peak);
    report(statistics, 1, softmax.total);

    float masses = 0.0f, moments = 0.0f;
    each_vector(targets.data ? classes : 0, [&](int first) {
        const Vector z = load<VECTOR>(row + first), t = load<VECTOR>(targets[blockIdx.x] + first);
        UNROLL for (int i = 0; i < VECTOR; ++i) {
            if (first + i >= classes) continue;
            const float log_mass = kind == COEFFICIENTS ? 0.0f : kind == MASSES ? logf(t[i]) : t[i];
            masses += mass_of(t[i], kind);
            moments += times(mass_of(t[i], kind), log_mass + (level - z[i]));
        }
    });
    report(statistics, 2, block_sum(masses));
    report(statistics, 3, block_sum(moments));
}

// out = scale·exp(z − peak) − target_scale·m − label_scale·[column = label]. It may be the logits.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) row_gradient(
    Rows<const Stored> logits, Rows<const Target> targets, int kind, int classes, int width,
    const float* peaks, const float* scales, const float* target_scales, const Index* labels,
    const float* label_scales, Rows<Result> out) {
    const int row = blockIdx.x;
    const float peak = peaks[row], scale = scales[row];
    const float target_scale = targets.data ? target_scales[row] : 0.0f;
    const Index label = labels ? labels[row] : -1;

    each_vector(width, [&](int first) {
        const Vector z = load<VECTOR>(logits[row] + first);
        const bool has_targets = targets.data && first < classes;
        const Vector t = has_targets ? load<VECTOR>(targets[row] + first) : Vector{};
        Vector grad;
        UNROLL for (int i = 0; i < VECTOR; ++i) {
            grad[i] = times(scale, expf(z[i] - peak));
            if (has_targets) grad[i] -= times(target_scale, mass_of(t[i], kind));
            if (first + i == label) grad[i] -= label_scales[row];
            if (first + i >= classes) grad[i] = 0.0f;
        }
        store(out[row] + first, grad);
    });
}

// A whole vocabulary's cross entropy, and its gradient unless `upstream` is null.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) row_cross_entropy(
    Rows<const Stored> logits, int classes, int width, const Index* labels, const float* upstream,
    float* values, Rows<Result> out) {
    const Stored* row = logits[blockIdx.x];
    const int label = labels[blockIdx.x];
    // If `out` is the logits, the thread that overwrites the label's must be the one to read it.
    const bool has_label = label / VECTOR % blockDim.x == threadIdx.x;
    const Softmax softmax = measure(row, classes);
    if (has_label) {
        const float gap = reference_level(softmax.peak) - widen(row[label]);
        values[blockIdx.x] = gap + logf(softmax.total);
    }
    if (!upstream) return;

    // Backwards, as the end of the row may still be in the cache.
    const float factor = upstream[blockIdx.x], scale = times(factor, 1.0f / softmax.total);
    const int step = blockDim.x * VECTOR, last = (width - 1) / step * step + threadIdx.x * VECTOR;
    for (int start = last < width ? last : last - step; start >= 0; start -= AHEAD * step) {
        Vector z[AHEAD];
        UNROLL for (int k = 0; k < AHEAD; ++k) {
            z[k] = load<VECTOR>(row + (start >= k * step ? start - k * step : start));
        }
        UNROLL for (int k = 0; k < AHEAD; ++k) {
            const int first = start - k * step;
            UNROLL for (int i = 0; i < VECTOR; ++i) {
                const float share = times(scale, expf(z[k][i] - softmax.peak));
                z[k][i] = first + i >= classes ? 0.0f : first + i == label ? share - factor : share;
            }
            if (first >= 0) store(out[blockIdx.x] + first, z[k]);
        }
    }
}

// ---- Distillation: P is the student's softmax, and Q the teacher's -----------------------------

enum Divergence { FORWARD_KL, REVERSE_KL, JENSEN_SHANNON };

// A column's part of D, and its coefficient a = −P·∂D/∂P up to a multiple of P.
struct Contribution {
    float term, coefficient;
};

DEVICE float log_add_exp(float a, float b) {
    return a == b ? a + logf(2.0f) : maximum(a, b) + log1pf(expf(-fabsf(a - b)));
}

DEVICE Contribution contribution(int divergence, float log_p, float log_q, float teacher_share) {
    const float p = expf(log_p), q = expf(log_q);
    if (divergence == FORWARD_KL) return {times(q, log_q - log_p), q};
    if (divergence == REVERSE_KL) return {times(p, log_p - log_q), -times(p, log_p - log_q)};
    const float log_mix = log_add_exp(log_q + logf(teacher_share), log_p + log1pf(-teacher_share));
    const float student_term = (1.0f - teacher_share) * times(p, log_p - log_mix);
    return {teacher_share * times(q, log_q - log_mix) + student_term, -student_term};
}

// [2, R]: D and Σ a. The teacher's logits become a. `normalizers` [4, R] are the peak and the log
// of the total, of the student and then of the teacher.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) row_divergence(
    Rows<const float> student, Rows<float> teacher, int classes, const float* normalizers,
    int divergence, float teacher_share, double* statistics) {
    const int row = blockIdx.x;
    Floats<4> levels;
    UNROLL for (int k = 0; k < 4; ++k) levels[k] = normalizers[Index(k) * gridDim.x + row];

    float terms = 0.0f, coefficients = 0.0f;
    each_vector(classes, [&](int first) {
        const Vector z = load<VECTOR>(student[row] + first);
        Vector t = load<VECTOR>(teacher[row] + first);
        UNROLL for (int i = 0; i < VECTOR; ++i) {
            if (first + i >= classes) continue;
            const Contribution part = contribution(divergence, z[i] - levels[0] - levels[1],
                                                   t[i] - levels[2] - levels[3], teacher_share);
            terms += part.term;
            coefficients += part.coefficient;
            t[i] = part.coefficient;
        }
        store(teacher[row] + first, t);
    });
    report(statistics, 0, block_sum(terms));
    report(statistics, 1, block_sum(coefficients));
}
