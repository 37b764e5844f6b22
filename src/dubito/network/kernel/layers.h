/* One dense layer on one tile. A `Column` holds one unit's value for each row of the tile.
 *
 * The block functions take their sizes and their last step as constants, so each call site
 * compiles to a loop whose sums stay in registers until they are finished.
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
                          Column *beside, Column *out) {
    /* Fewer units take more rows at a time, or each sum would wait for its own last term. */
    const int span = 2 * units <= UNITS && 2 * SPAN <= VECTORS ? 2 * SPAN : SPAN;
    for (int first = 0; first < VECTORS; first += span) {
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
                    Column *out, int64_t outputs) {
#define PRODUCT(units)                                                                       \
    for (; j + units <= outputs; j += units)                                                 \
    product_block(units, ending, matrix + j * j_stride, j_stride, i_stride,                  \
                  bias ? bias + j : NULL, in, inputs, beside ? beside + j : NULL, out + j)
    int64_t j = 0;
    if (UNITS > 4) PRODUCT(UNITS);
    PRODUCT(4);
    PRODUCT(2);
    PRODUCT(1);
#undef PRODUCT
}

/* `derivative` is NULL if no backward pass follows. */
static void layer_forward(const Layer *layer, const float *position, const Column *in, Column *out,
                          Column *derivative) {
    const float *bias = layer->bias < 0 ? NULL : position + layer->bias;
#define FORWARD(ending, beside)                                                                    \
    product(ending, position + layer->weight, layer->inputs, 1, bias, in, layer->inputs, beside, \
            out, layer->outputs)
    if (layer->activation == IDENTITY) FORWARD(IDENTITY, NULL);
    else if (layer->activation == RELU) FORWARD(RELU, NULL);
    else if (layer->activation == TANH) FORWARD(TANH, derivative);
    else if (derivative) FORWARD(SILU, derivative);
    else FORWARD(SILU, NULL);
#undef FORWARD
}

/* Carry `delta` back through the weights and the previous layer's activation, which left `values`
 * and `derivative`. The result takes the derivative's place.
 */
static void layer_backward(const Layer *layer, const float *position, const Column *delta,
                           Column *values, Column *derivative) {
#define BACKWARD(ending, beside)                                                                 \
    product(ending, position + layer->weight, 1, layer->inputs, NULL, delta, layer->outputs, \
            beside, derivative, layer->inputs)
    if (layer[-1].activation == IDENTITY) BACKWARD(IDENTITY, NULL);
    else if (layer[-1].activation == RELU) BACKWARD(TIMES_STEP, values);
    else BACKWARD(TIMES_STORED, derivative);
#undef BACKWARD
}

/* sums[j stride + i] += delta[j] in[i]. Lanes stay apart until the last tile is done. */
INLINE void outer_block(const int units, const int width, const Column *delta, const Column *in,
                        vec *sums, int64_t stride) {
    vec sum[4][4];
    UNROLL for (int j = 0; j < units; j++)
        UNROLL for (int i = 0; i < width; i++) sum[j][i] = delta[j][0] * in[i][0];
    _Pragma("GCC unroll 3") for (int v = 1; v < VECTORS; v++)
        UNROLL for (int j = 0; j < units; j++)
            UNROLL for (int i = 0; i < width; i++) sum[j][i] += delta[j][v] * in[i][v];
    UNROLL for (int j = 0; j < units; j++)
        UNROLL for (int i = 0; i < width; i++) sums[j * stride + i] += sum[j][i];
}

INLINE void outer_rows(const int units, const Column *delta, const Column *in, int64_t inputs,
                       vec *sums) {
    int64_t i = 0;
    for (; i + OUTER_WIDTH <= inputs; i += OUTER_WIDTH)
        outer_block(units, OUTER_WIDTH, delta, in + i, sums + i, inputs);
    for (; i + 2 <= inputs; i += 2) outer_block(units, 2, delta, in + i, sums + i, inputs);
    for (; i < inputs; i++) outer_block(units, 1, delta, in + i, sums + i, inputs);
}

static void layer_gradient(const Layer *layer, const Column *delta, const Column *in, vec *sums) {
#define OUTER(units)                                \
    for (; j + units <= layer->outputs; j += units) \
    outer_rows(units, delta + j, in, layer->inputs, sums + layer->weight + j * layer->inputs)
    int64_t j = 0;
    OUTER(4);
    OUTER(2);
    OUTER(1);
#undef OUTER
    if (layer->bias < 0) return;
    for (j = 0; j < layer->outputs; j++) {
        vec sum = sums[layer->bias + j];
        UNROLL for (int v = 0; v < VECTORS; v++) sum += delta[j][v];
        sums[layer->bias + j] = sum;
    }
}
