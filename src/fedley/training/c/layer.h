/* What the two kinds of layer share. */
#pragma once
#include "vectors.h"

/* A linear layer has kernel 0, and `channels` inputs. A convolution is followed by 2x2 max pooling. */
typedef struct {
    Size kernel, channels, height, width, units;
} Layer;

/* One layer's part in one step. Its errors, the gradient in its outputs, already carry the factor -lr / samples. */
typedef struct {
    Size samples;
    const float *inputs;
    float *outputs, *errors;
    float *errors_below; /* zeros to add to, or NULL for the first layer */
    /* Weights in PyTorch's layout, then biases: to = keep * from + pull * anchor + change. */
    const float *from, *anchor;
    float *to;
    float keep, pull;
    /* If set, `to` is left alone: `weight` times the distance travelled from `start` is added to `sum` instead. */
    float *sum, weight;
    const float *start;
    Vector *squares; /* gathers the squares of that distance */
} Step;

/* Returns what the caller adds to `squares`. */
INLINE Vector move(const Step *step, Size at, Vector change, Size count, int summing) {
    if (step->anchor) change += step->pull * load(step->anchor + at, count);
    Vector moved = step->keep * load(step->from + at, count) + change;
    if (!summing) return store(step->to + at, moved, count), (Vector){0};
    Vector travelled = moved - load(step->start + at, count);
    store(step->sum + at, load(step->sum + at, count) + step->weight * travelled, count);
    return travelled * travelled;
}
