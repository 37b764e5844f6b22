/* One dense layer on one tile. A `Column` holds one unit's value for each row of the tile.
 *
 * The block functions take their sizes and their last step as constants, so each call site
 * compiles to a loop whose sums stay in registers until they are finished. Only the first
 * `vectors` of a column count, which are fewer than all in the last tile.
 */

typedef vec Column[VECTORS];

/* Beside the activations, a product can end by multiplying with the derivative of one. */
enum { TIMES_STORED = TANH + 1, TIMES_STEP };

/* `beside` holds the derivative of SILU and TANH, which an activation writes unless it is NULL, and
 * TIMES_STORED reads. A ReLU's derivative is the step function of its value, in TIMES_STEP.
 */
INLINE vec finish(const int ending, vec x, vec *beside) {
    if (ending == RELU) return at_least(0.0f, x);
    if (ending == TIMES_STORED) return x * *beside;
    if (ending == TIMES_STEP) return keep(*beside > 0.0f, x);
    if (ending == SILU) {
        vec gate = falling_sigmoid(-LOG2_E * x), value = x * gate;
        if (beside) *beside = gate + value * (1.0f - gate);
        return value;
    }
    if (ending == TANH) {
        vec value = 2.0f * falling_sigmoid(-2.0f * LOG2_E * x) - 1.0f;
        if (beside) *beside = 1.0f - value * value;
        return value;
    }
    return x;
}

/* out[j] = finish(bias[j] + sum_i matrix[j j_stride + i i_stride] in[i]), for j < units. */
INLINE void product_block(const int units, const int ending, const float *matrix, int64_t j_stride,
                          int64_t i_stride, const float *bias, const Column *in, int64_t inputs,
                          Column *beside, Column *out, int vectors) {
    /* Fewer units take more rows at a time, or each sum would wait for its own last term. */
    const int span = 2 * units <= UNITS && 2 * SPAN <= VECTORS ? 2 * SPAN : SPAN;
    for (int first = 0; first < vectors; first += span) {
        vec sum[UNITS][2 * SPAN];
        UNROLL for (int j = 0; j < units; j++)
            UNROLL for (int v = 0; v < span; v++) sum[j][v] = splat(bias ? bias[j] : 0.0f);
        _Pragma("GCC unroll 2") for (int64_t i = 0; i < inputs; i++)
            UNROLL for (int j = 0; j < units; j++) {
                float weight = matrix[j * j_stride + i * i_stride];
                UNROLL for (int v = 0; v < span; v++) sum[j][v] += weight * in[i][first + v];
            }
        UNROLL for (int j = 0; j < units; j++)
            UNROLL for (int v = 0; v < span; v++)
                out[j][first + v] = finish(ending, sum[j][v], beside ? beside[j] + first + v : NULL);
    }
}

INLINE void product(const int ending, const float *matrix, int64_t j_stride, int64_t i_stride,
                    const float *bias, const Column *in, int64_t inputs, Column *beside,
                    Column *out, int64_t outputs, int vectors) {
#define PRODUCT(units)                                                                       \
    for (; j + units <= outputs; j += units)                                                 \
    product_block(units, ending, matrix + j * j_stride, j_stride, i_stride,                  \
                  bias ? bias + j : NULL, in, inputs, beside ? beside + j : NULL, out + j, vectors)
    int64_t j = 0;
    if (UNITS > 4) PRODUCT(UNITS);
    PRODUCT(4);
    PRODUCT(2);
    PRODUCT(1);
#undef PRODUCT
}

/* `derivative` is NULL if no backward pass follows. */
static void layer_forward(const Layer *layer, const float *position, const Column *in, Column *out,
                          Column *derivative, int vectors) {
    const float *bias = layer->bias < 0 ? NULL : position + layer->bias;
#define FORWARD(ending, beside)                                                                    \
    product(ending, position + layer->weight, layer->inputs, 1, bias, in, layer->inputs, beside, \
            out, layer->outputs, vectors)
    if (layer->activation == IDENTITY) FORWARD(IDENTITY, NULL);
    else if (layer->activation == RELU) FORWARD(RELU, NULL);
    else if (layer->activation == TANH) FORWARD(TANH, derivative);
    else if (derivative) FORWARD(SILU, derivative);
    else FORWARD(SILU, NULL);
#undef FORWARD
}

/* Carry `delta` back through the weights and the previous layer's activation, which left `values`
 * and `derivative`. The result takes the place of whichever is read, which keeps it in the cache.
 */
static Column *layer_backward(const Layer *layer, const float *position, const Column *delta,
                           Column *values, Column *derivative, int vectors) {
    Column *before = layer[-1].activation == RELU ? values : derivative;
#define BACKWARD(ending, beside)                                                                 \
    product(ending, position + layer->weight, 1, layer->inputs, NULL, delta, layer->outputs, \
            beside, before, layer->inputs, vectors)
    if (layer[-1].activation == IDENTITY) BACKWARD(IDENTITY, NULL);
    else if (layer[-1].activation == RELU) BACKWARD(TIMES_STEP, before);
    else BACKWARD(TIMES_STORED, before);
#undef BACKWARD
    return before;
}

/* sums[j stride + i] += delta[j] in[i]. Lanes stay apart until the last tile is done. */
INLINE void outer_block(const int units, const int width, const Column *delta, const Column *in,
                        vec *sums, int64_t stride, int vectors) {
    vec sum[4][4];
    UNROLL for (int j = 0; j < units; j++)
        UNROLL for (int i = 0; i < width; i++) sum[j][i] = delta[j][0] * in[i][0];
    _Pragma("GCC unroll 3") for (int v = 1; v < vectors; v++)
        UNROLL for (int j = 0; j < units; j++)
            UNROLL for (int i = 0; i < width; i++) sum[j][i] += delta[j][v] * in[i][v];
    UNROLL for (int j = 0; j < units; j++)
        UNROLL for (int i = 0; i < width; i++) sums[j * stride + i] += sum[j][i];
}

/* The gradient of so many units, from unit `first` on. */
INLINE void outer_rows(const int units, const Layer *layer, int64_t first, const Column *delta,
                       const Column *in, vec *sums, int vectors) {
    int64_t inputs = layer->inputs, i = 0;
    delta += first;
    if (layer->bias >= 0) /* These additions run beside the multiplications that follow. */
        UNROLL for (int j = 0; j < units; j++) {
            vec sum = delta[j][0];
            for (int v = 1; v < vectors; v++) sum += delta[j][v];
            sums[layer->bias + first + j] += sum;
        }
    sums += layer->weight + first * inputs;
#define OUTER(width)                        \
    for (; i + width <= inputs; i += width) \
    outer_block(units, width, delta, in + i, sums + i, inputs, vectors)
    OUTER(OUTER_WIDTH);
    OUTER(2);
    OUTER(1);
#undef OUTER
}

INLINE void outer(const Layer *layer, const Column *delta, const Column *in, vec *sums,
                  int vectors) {
    int64_t j = 0;
    for (; j + 4 <= layer->outputs; j += 4) outer_rows(4, layer, j, delta, in, sums, vectors);
    for (; j + 2 <= layer->outputs; j += 2) outer_rows(2, layer, j, delta, in, sums, vectors);
    for (; j < layer->outputs; j++) outer_rows(1, layer, j, delta, in, sums, vectors);
}

static void layer_gradient(const Layer *layer, const Column *delta, const Column *in, vec *sums,
                           int vectors) {
    if (vectors == VECTORS) outer(layer, delta, in, sums, VECTORS); /* which unrolls */
    else outer(layer, delta, in, sums, vectors);
}
