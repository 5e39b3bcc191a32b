/* One client's local SGD on linear layers with ReLU between, in one call. native.py compiles and calls it.
 *
 * At a batch of a few dozen, PyTorch spends as long on calls and on packing matrices as on arithmetic. Here
 * the weights stay in PyTorch's own layout and in the cache, and no gradient is ever stored.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, ROWS = 8 };
#define IN_EACH_QUAD(...) QUAD(0, __VA_ARGS__), QUAD(4, __VA_ARGS__), QUAD(8, __VA_ARGS__), QUAD(12, __VA_ARGS__)
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 4 };
#define IN_EACH_QUAD(...) QUAD(0, __VA_ARGS__), QUAD(4, __VA_ARGS__)
#else
enum { LANES = 4, ROWS = 4 };
#define IN_EACH_QUAD(...) QUAD(0, __VA_ARGS__)
#endif
/* A tile of ROWS x COLUMNS running sums fits the processor's vector registers. */
enum { COLUMNS = 3 };
enum { DONE, NO_MEMORY, OUT_OF_RANGE };

#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)

/* Picks four values from each quad of two vectors. The second vector's places start at LANES. */
#define QUAD(start, a, b, c, d) start + a, start + b, start + c, start + d
#if defined(__clang__)
#define MIX(first, second, ...) __builtin_shufflevector(first, second, IN_EACH_QUAD(__VA_ARGS__))
#else
#define MIX(first, second, ...) __builtin_shuffle(first, second, (Places){IN_EACH_QUAD(__VA_ARGS__)})
#endif
#if defined(__AVX__)
/* Or GCC loads the vector again for each product that uses it. */
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define IN_REGISTER(vector)
#endif

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Places __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16)));

/* What stays the same from one client to the next. */
typedef struct {
    Size layers;
    const Size *widths; /* the inputs, then each layer's outputs */
    float *parameters;  /* each layer's weights (outputs x inputs), then its biases */
    const void *data;   /* raw inputs, a row a sample */
    Size data_rows, data_is_bytes;
    const float *mean, *scale; /* for each input value */
} Model;

/* A step sets parameters = keep * parameters + pull * anchor - lr * gradient. */
typedef struct {
    const float *from, *anchor;
    float *to;
    float keep, pull;
} Step;

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size padded(Size count, Size unit) { return (count + unit - 1) / unit * unit; }

INLINE Vector load(const float *from, Size count) {
    Vector vector = {0};
#if defined(__AVX512F__)
    if (count < LANES) return (Vector)_mm512_maskz_loadu_ps((1u << count) - 1, from);
#endif
    memcpy(&vector, from, sizeof(float) * count);
    return vector;
}

INLINE void store(float *to, Vector vector, Size count) {
#if defined(__AVX512F__)
    if (count < LANES) return _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)vector);
#endif
    memcpy(to, &vector, sizeof(float) * count);
}

/* The sums of four vectors' values. Adding across vectors first leaves only one to fold. */
INLINE Quad totals(Vector a, Vector b, Vector c, Vector d) {
    Vector ab = MIX(a, b, 0, LANES, 1, LANES + 1) + MIX(a, b, 2, LANES + 2, 3, LANES + 3);
    Vector cd = MIX(c, d, 0, LANES, 1, LANES + 1) + MIX(c, d, 2, LANES + 2, 3, LANES + 3);
    Vector all = MIX(ab, cd, 0, 1, LANES, LANES + 1) + MIX(ab, cd, 2, 3, LANES + 2, LANES + 3);
    Quad sum = {0};
    EACH(part, LANES / 4) sum += (Quad){all[4 * part], all[4 * part + 1], all[4 * part + 2], all[4 * part + 3]};
    return sum;
}

INLINE void dot_step(Vector sums[ROWS][COLUMNS], const float *weights[ROWS], const float *inputs, Size stride,
                     Size at, Size count) {
    Vector loaded[COLUMNS];
    EACH(column, COLUMNS) loaded[column] = load(inputs + column * stride + at, LANES);
    EACH(row, ROWS) {
        Vector weight = load(weights[row] + at, count);
        IN_REGISTER(weight);
        EACH(column, COLUMNS) sums[row][column] += weight * loaded[column];
    }
}

/* outputs = inputs * weights' + biases. Rows of activations are padded to whole vectors with zeros. */
static void forward(const float *weights, const float *inputs, float *outputs, Size samples, Size in, Size out) {
    const Size stride = padded(in, LANES);
    for (Size unit = 0; unit < out; unit += ROWS) {
        const float *own[ROWS];
        EACH(row, ROWS) own[row] = weights + least(unit + row, out - 1) * in;
        Quad biases[ROWS / 4] = {0};
        memcpy(biases, weights + out * in + unit, sizeof(float) * least(ROWS, out - unit));
        for (Size sample = 0; sample < samples; sample += COLUMNS) {
            Vector sums[ROWS][COLUMNS] = {0};
            Size at = 0;
            for (; at + LANES <= in; at += LANES) dot_step(sums, own, inputs + sample * stride, stride, at, LANES);
            if (at < in) dot_step(sums, own, inputs + sample * stride, stride, at, in - at);
            EACH(column, COLUMNS) EACH(part, ROWS / 4) {
                Vector(*four)[COLUMNS] = sums + 4 * part;
                Quad total = totals(four[0][column], four[1][column], four[2][column], four[3][column]) + biases[part];
                memcpy(outputs + (sample + column) * padded(out, LANES) + unit + 4 * part, &total, sizeof total);
            }
        }
    }
    /* The last tile repeats its last unit into the padding. */
    for (Size sample = 0; sample < samples + COLUMNS && out % ROWS; sample++)
        memset(outputs + sample * padded(out, LANES) + out, 0, sizeof(float) * (ROWS - out % ROWS));
}

/* sums[row] += the sum over terms of factors[row, term] * vectors[term], for `columns` vectors of `count` values. */
INLINE void combine(Vector sums[ROWS][COLUMNS], const float *factors, Size row_stride, Size term_stride,
                    const float *vectors, Size stride, Size terms, int columns, Size count) {
    for (Size term = 0; term < terms; term++) {
        Vector loaded[COLUMNS];
        EACH(column, columns) {
            loaded[column] = load(vectors + term * stride + column * LANES, count);
            IN_REGISTER(loaded[column]);
        }
        EACH(row, ROWS) {
            float factor = factors[row * row_stride + term * term_stride];
            EACH(column, columns) sums[row][column] += factor * loaded[column];
        }
    }
}

/* Covers a row of `width` values with the widest tiles that fit. */
#define ACROSS(width, tile, ...)                                                                   \
    for (Size at = 0; at < (width);) {                                                             \
        if (at + COLUMNS * LANES <= (width)) tile(__VA_ARGS__, at, COLUMNS, LANES), at += COLUMNS * LANES; \
        else if (at + LANES <= (width)) tile(__VA_ARGS__, at, 1, LANES), at += LANES;              \
        else tile(__VA_ARGS__, at, 1, (width) - at), at = (width);                                 \
    }

INLINE void backward_tile(const float *weights, const float *errors, float *below, Size in, Size out, Size at,
                          int columns, Size count) {
    Vector sums[ROWS][COLUMNS] = {0};
    combine(sums, errors, padded(out, LANES), 1, weights + at, in, out, columns, count);
    EACH(row, ROWS) EACH(column, columns)
        store(below + row * padded(in, LANES) + at + column * LANES, sums[row][column], LANES);
}

/* below = errors * weights, where the inputs passed ReLU. */
static void backward(const float *weights, const float *errors, const float *restrict inputs, float *restrict below,
                     Size samples, Size in, Size out) {
    for (Size sample = 0; sample < samples; sample += ROWS)
        ACROSS(in, backward_tile, weights, errors + sample * padded(out, LANES), below + sample * padded(in, LANES), in, out)
    for (Size at = 0; at < samples * padded(in, LANES); at++) below[at] = inputs[at] > 0 ? below[at] : 0;
}

INLINE void move(Step step, Size at, Vector change, Size count) {
    if (step.anchor) change += step.pull * load(step.anchor + at, count);
    store(step.to + at, step.keep * load(step.from + at, count) + change, count);
}

INLINE void descend_tile(Step step, const float *errors, const float *inputs, Size samples, Size in, Size out,
                         Size unit, Size at, int columns, Size count) {
    Vector sums[ROWS][COLUMNS] = {0};
    combine(sums, errors + unit, 1, padded(out, LANES), inputs + at, padded(in, LANES), samples, columns, LANES);
    EACH(row, ROWS) if (unit + row < out) EACH(column, columns)
        move(step, (unit + row) * in + at + column * LANES, sums[row][column], count);
}

/* The errors already carry the factor -lr / samples. */
static void descend(Step step, const float *errors, const float *inputs, Size samples, Size in, Size out) {
    for (Size unit = 0; unit < out; unit += ROWS) ACROSS(in, descend_tile, step, errors, inputs, samples, in, out, unit)
    for (Size unit = 0; unit < out; unit += LANES) {
        Vector sum = {0};
        for (Size sample = 0; sample < samples; sample++) sum += load(errors + sample * padded(out, LANES) + unit, LANES);
        move(step, out * in + unit, sum, least(LANES, out - unit));
    }
}

static void standardise(const Model *model, const void *data, Size row, float *restrict to) {
    const Size size = model->widths[0];
    const uint8_t *restrict bytes = (const uint8_t *)data + row * size;
    const float *restrict floats = (const float *)data + row * size, *mean = model->mean, *scale = model->scale;
    if (model->data_is_bytes) for (Size at = 0; at < size; at++) to[at] = (bytes[at] - mean[at]) * scale[at];
    else for (Size at = 0; at < size; at++) to[at] = (floats[at] - mean[at]) * scale[at];
}

/* Returns the cross-entropy, and sets `errors` to `factor` times its gradient. */
static float cross_entropy(float *logits, float *errors, Size classes, Size label, const uint8_t *hidden, float factor) {
    float top = -INFINITY, total = 0;
    for (Size at = 0; at < classes; at++) {
        if (hidden && hidden[at]) logits[at] = -1e9f; /* MASKED, in network.py */
        top = logits[at] > top ? logits[at] : top;
    }
    /* Below this, values would soon be subnormal, which some processors take a hundred times as long over. */
    for (Size at = 0; at < classes; at++) total += errors[at] = logits[at] - top < -60 ? 0 : expf(logits[at] - top);
    for (Size at = 0; at < classes; at++) errors[at] = (errors[at] / total - (at == label)) * factor;
    return logf(total) - (logits[label] - top);
}

/* Trains from `start`, which may be the model's own parameters. Row ~i is row i of `made`. */
int train(const Model *model, const float *start, const void *made, Size made_rows, const Size *rows,
          const Size *labels, const Size *sizes, Size steps, const uint8_t *hidden, float lr, float keep,
          const float *anchor, float pull, double *loss) {
    const Size layers = model->layers, *widths = model->widths, classes = widths[layers];
    Size most = 0, values = 0, offsets[layers + 1];
    for (Size step = 0, sample = 0; step < steps; step++) {
        most = sizes[step] > most ? sizes[step] : most;
        for (Size end = sample + sizes[step]; sample < end; sample++)
            if (rows[sample] >= model->data_rows || rows[sample] < -made_rows || labels[sample] < 0 || labels[sample] >= classes)
                return OUT_OF_RANGE;
    }
    most += ROWS + COLUMNS; /* a tile may reach past the batch, into rows that nothing else reads */
    for (Size layer = 0; layer <= layers; layer++) values += (layer ? 2 : 1) * most * padded(widths[layer], LANES);
    float *memory = aligned_alloc(64, padded(sizeof(float) * values, 64)), *activations[layers + 1], *errors[layers + 1];
    if (!memory) return NO_MEMORY;
    memset(memory, 0, sizeof(float) * values);
    activations[0] = memory, offsets[0] = 0;
    for (Size layer = 1; layer <= layers; layer++) {
        errors[layer] = activations[layer - 1] + most * padded(widths[layer - 1], LANES);
        activations[layer] = errors[layer] + most * padded(widths[layer], LANES);
        offsets[layer] = offsets[layer - 1] + (widths[layer - 1] + 1) * widths[layer];
    }

    *loss = 0;
    for (Size step = 0; step < steps; rows += sizes[step], labels += sizes[step], step++) {
        const Size samples = sizes[step];
        const float *from = step ? model->parameters : start;
        for (Size sample = 0; sample < samples; sample++) {
            const Size row = rows[sample];
            standardise(model, row < 0 ? made : model->data, row < 0 ? ~row : row, memory + sample * padded(widths[0], LANES));
        }
        for (Size layer = 0; layer < layers; layer++) {
            float *outputs = activations[layer + 1];
            forward(from + offsets[layer], activations[layer], outputs, samples, widths[layer], widths[layer + 1]);
            if (layer + 1 < layers)
                for (Size at = 0; at < samples * padded(widths[layer + 1], LANES); at++) outputs[at] = outputs[at] < 0 ? 0 : outputs[at];
        }
        for (Size sample = 0, at = 0; sample < samples; sample++, at += padded(classes, LANES))
            *loss += cross_entropy(activations[layers] + at, errors[layers] + at, classes, labels[sample], hidden, -lr / samples);
        for (Size layer = layers - 1; layer >= 0; layer--) {
            const Size at = offsets[layer], in = widths[layer], out = widths[layer + 1];
            if (layer) backward(from + at, errors[layer + 1], activations[layer], errors[layer], samples, in, out);
            Step moves = {from + at, anchor ? anchor + at : NULL, model->parameters + at, keep, pull};
            descend(moves, errors[layer + 1], activations[layer], samples, in, out);
        }
    }
    free(memory);
    return DONE;
}
