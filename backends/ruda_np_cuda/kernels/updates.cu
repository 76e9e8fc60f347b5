// The element-wise work of optimizers, in one pass each. A thread takes VECTOR neighbours.
// `working` is null, or the half-precision parameter of a float32 master.
//
// Defined by the launcher: Stored (a weight and its state), Gradient, Working and VECTOR.

#include "common.cuh"

constexpr int THREADS = 256;

using Vector = Floats<VECTOR>;

DEVICE Index first_element() { return thread_in_grid() * VECTOR; }

template <class Element>
DEVICE Vector read(const Element* array) {
    return load<VECTOR>(array + first_element());
}

// A null array is passed over.
template <class Element>
DEVICE void write(Element* array, const Vector& values) {
    if (array) store(array + first_element(), values);
}

// θ ← keep·θ − rate·m / (root_correction·√v + eps). The rests are 1 − β, formed in float64.
extern "C" __global__ void __launch_bounds__(THREADS) adamw_update(
    Stored* weight, Working* working, const Gradient* grad, const double* grad_scale,
    Stored* exp_avg, Stored* exp_avg_sq, Stored* max_exp_avg_sq, Index size, float beta1,
    float rest1, float beta2, float rest2, float eps, float keep, float rate,
    float root_correction, bool cautious) {
    if (first_element() >= size) return;
    const Vector theta = read(weight), g = float(*grad_scale) * read(grad);
    const Vector m = beta1 * read(exp_avg) + rest1 * g;
    Vector v = beta2 * read(exp_avg_sq) + rest2 * g * g;
    write(exp_avg, m);
    write(exp_avg_sq, v);
    if (max_exp_avg_sq) {
        v = map(Larger{}, v, read(max_exp_avg_sq));
        write(max_exp_avg_sq, v);
    }

    const auto step = [&](float theta, float m, float v) {
        const bool decays = !cautious || (theta >= 0.0f) == (m >= 0.0f);
        return (decays ? keep * theta : theta) - rate * m / (root_correction * sqrtf(v) + eps);
    };
    const Vector updated = map(step, theta, m, v);
    write(weight, updated);
    write(working, updated);
}

// M ← decay·M + inflow·g, and then U = ahead·M + direct·g, rounded to the iteration's type.
extern "C" __global__ void __launch_bounds__(THREADS) momentum_update(
    Stored* momentum, const Gradient* grad, const double* grad_scale, Working* direction,
    Index size, float decay, float inflow, float ahead, float direct) {
    if (first_element() >= size) return;
    const Vector g = float(*grad_scale) * read(grad), m = decay * read(momentum) + inflow * g;
    write(momentum, m);
    write(direction, ahead * m + direct * g);
}

// θ ← keep·θ − rate·direction
extern "C" __global__ void __launch_bounds__(THREADS) direction_update(
    Stored* weight, Working* working, const Gradient* direction, Index size, float keep,
    float rate) {
    if (first_element() >= size) return;
    const Vector updated = keep * read(weight) - rate * read(direction);
    write(weight, updated);
    write(working, updated);
}

// Each block's part of Σ g², in double precision, where no square overflows.
extern "C" __global__ void __launch_bounds__(THREADS) sum_squares(
    const Gradient* grad, Index size, double* terms) {
    auto& by_thread = static_shared<double[THREADS]>();
    double total = 0.0;
    const Index step = Index(gridDim.x) * THREADS * VECTOR;
    for (Index first = first_element(); first < size; first += step) {
        const Vector g = load<VECTOR>(grad + first);
        UNROLL for (int i = 0; i < VECTOR; ++i) total += double(g[i]) * g[i];
    }
    by_thread[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (int thread = 1; thread < THREADS; ++thread) total += by_thread[thread];
    terms[blockIdx.x] = total;
}
