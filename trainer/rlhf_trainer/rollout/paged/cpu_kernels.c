/* Decoding kernels for a CPU. cpu_kernels.py compiles them for one dtype, and gives their tensors' shapes.
 * All tensors are contiguous, and all arithmetic is in float32. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* The floats in a vector register, and how many vectors of sums fit the registers for each row of a tile. */
#if defined(__AVX512F__)
enum { LANES = 16, MOST_VECTORS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, MOST_VECTORS = 2 };
#else
enum { LANES = 4, MOST_VECTORS = 4 };
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Half __attribute__((vector_size(2 * LANES), aligned(4)));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

/* With fewer operations than this, waking another thread takes longer than the work. */
enum { PARALLEL_WORK = 1 << 15 };

INLINE float from_bits(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t to_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }

#ifdef BFLOAT16
typedef uint16_t Element;
INLINE float widen(Element value) { return from_bits((uint32_t)value << 16); }
INLINE Element narrow(float value) { return (to_bits(value) + 0x7fff + (to_bits(value) >> 16 & 1)) >> 16; }
INLINE Vector load(const Element *values) {
  typedef Element Narrow __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
  typedef uint32_t Wide __attribute__((vector_size(4 * LANES)));
  return (Vector)(__builtin_convertvector(*(Narrow *)values, Wide) << 16);
}
#else
typedef float Element;
INLINE float widen(Element value) { return value; }
INLINE Element narrow(float value) { return value; }
INLINE Vector load(const Element *values) { return *(Vector *)values; }
#endif

INLINE Four fold(Vector whole) {
  union { Vector whole; Half halves[2]; Four fours[LANES / 4]; } parts = {whole};
  if (LANES == 16) parts.halves[0] += parts.halves[1];
  if (LANES >= 8) parts.fours[0] += parts.fours[LANES >= 8];
  return parts.fours[0];
}

/* The sum of each of four vectors. */
INLINE Four totals(const Vector *vectors) {
  Four a = fold(vectors[0]), b = fold(vectors[1]), c = fold(vectors[2]), d = fold(vectors[3]);
  Four ab = (Four){a[0], b[0], a[1], b[1]} + (Four){a[2], b[2], a[3], b[3]};
  Four cd = (Four){c[0], d[0], c[1], d[1]} + (Four){c[2], d[2], c[3], d[3]};
  return (Four){ab[0], ab[1], cd[0], cd[1]} + (Four){ab[2], ab[3], cd[2], cd[3]};
}

/* exp(x) as 2^n exp(r), with a Taylor series in r. Unlike expf, the compiler can vectorise it. NaN stays NaN. */
INLINE float exponential(float x) {
  x = x < -87 ? -87 : x > 88 ? 88 : x;
  float rounded = x * 1.44269504f + 0x1.8p23f, n = rounded - 0x1.8p23f;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts, of which the first multiplies exactly */
  float series = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * series)));
  return series * from_bits((to_bits(rounded) + 127) << 23);
}

void add_norm(Element *hidden, const Element *change, const Element *weight, Element *output, long rows, long width,
              double epsilon) {
  for (long row = 0; row < rows; row++, hidden += width, output += width) {
    if (change) {
#pragma omp simd
      for (long i = 0; i < width; i++) hidden[i] = narrow(widen(hidden[i]) + widen(change[row * width + i]));
    }
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long i = 0; i < width; i++) squares += widen(hidden[i]) * widen(hidden[i]);
    float factor = 1 / sqrtf(squares / width + (float)epsilon);
#pragma omp simd
    for (long i = 0; i < width; i++) output[i] = narrow(widen(hidden[i]) * factor * widen(weight[i]));
  }
}

void rotate(Element *states, const Element *cosines, const Element *sines, long rows, long heads, long width) {
  for (long row = 0; row < rows; row++, cosines += width, sines += width)
    for (long head = 0; head < heads; head++, states += width) {
#pragma omp simd
      for (long low = 0; low < width / 2; low++) {
        long high = low + width / 2;
        float first = widen(states[low]), second = widen(states[high]);
        states[low] = narrow(first * widen(cosines[low]) + second * widen(sines[low]));
        states[high] = narrow(second * widen(cosines[high]) + first * widen(sines[high]));
      }
    }
}

void gate(Element *gates, const Element *values, long count, long threads) {
#pragma omp parallel for simd num_threads(threads) if (parallel : count > PARALLEL_WORK)
  for (long i = 0; i < count; i++)
    gates[i] = narrow(widen(gates[i]) / (1 + exponential(-widen(gates[i]))) * widen(values[i]));
}

/* The products of a query with `count` keys, which lie `stride` apart. The rest of `scores` is left undefined. */
INLINE void score_keys(const float *query, const Element *keys, float *scores, long count, long stride, long width) {
  for (long token = 0; token < count; token += 4) {
    Vector sums[4] = {0};
    const Element *four[4];
    UNROLL for (int j = 0; j < 4; j++) four[j] = keys + MIN(token + j, count - 1) * stride;
    long i = 0;
    for (; i + LANES <= width; i += LANES)
      UNROLL for (int j = 0; j < 4; j++) sums[j] += *(Vector *)(query + i) * load(four[j] + i);
    *(Four *)(scores + token) = totals(sums);
    for (; i < width; i++)
      UNROLL for (int j = 0; j < 4; j++) scores[token + j] += query[i] * widen(four[j][i]);
  }
}

/* Multiplies `sums` by `decay`, and adds the weighted values. */
INLINE void add_values(float *sums, float decay, const float *weights, const Element *values, long count, long stride,
                       long width) {
  long i = 0;
  for (; i + LANES <= width; i += LANES) {
    Vector sum = *(Vector *)(sums + i) * decay;
    UNROLL for (long token = 0; token < count; token++) sum += weights[token] * load(values + token * stride + i);
    *(Vector *)(sums + i) = sum;
  }
  for (; i < width; i++) {
    sums[i] *= decay;
    for (long token = 0; token < count; token++) sums[i] += weights[token] * widen(values[token * stride + i]);
  }
}

/* Attention of one token's query heads that share a KV head, with a running softmax over its pages. */
INLINE void attend_to_pages(const Element *queries, const Element *keys, const Element *values, const int32_t *pages,
                            const float *sinks, Element *output, long start, long end, long group, long stride,
                            long width, float scale, float softcap) {
  float scaled[group][width], sums[group][width], peaks[group], masses[group], scores[PAGE_TOKENS];
  for (long head = 0; head < group; head++) {
    for (long i = 0; i < width; i++) scaled[head][i] = widen(queries[head * width + i]) * scale, sums[head][i] = 0;
    peaks[head] = sinks ? sinks[head] : -INFINITY, masses[head] = sinks ? 1 : 0;
  }
  for (long count; start < end; start += count) {
    count = MIN(PAGE_TOKENS - start % PAGE_TOKENS, end - start);
    long here = ((long)pages[start / PAGE_TOKENS] * PAGE_TOKENS + start % PAGE_TOKENS) * stride;
    long next = (long)pages[MIN(start + count, end - 1) / PAGE_TOKENS] * PAGE_TOKENS * stride;
    for (long head = 0; head < group; head++) {
      /* The processor cannot foresee the next page, so a part of it is asked for with each head. */
      for (long token = head; token < PAGE_TOKENS; token += group)
        for (long i = 0; i < width; i += 64 / sizeof(Element)) {
          __builtin_prefetch(keys + next + token * stride + i, 0, 2);
          __builtin_prefetch(values + next + token * stride + i, 0, 2);
        }
      score_keys(scaled[head], keys + here, scores, count, stride, width);
      float peak = peaks[head], mass = 0;
      for (long token = 0; token < count; token++) {
        if (softcap) scores[token] = softcap * tanhf(scores[token] / softcap);
        peak = scores[token] > peak ? scores[token] : peak;
      }
#pragma omp simd reduction(+ : mass)
      for (long token = 0; token < count; token++) mass += scores[token] = exponential(scores[token] - peak);
      float decay = exponential(peaks[head] - peak);
      peaks[head] = peak, masses[head] = masses[head] * decay + mass;
      add_values(sums[head], decay, scores, values + here, count, stride, width);
    }
  }
  for (long head = 0; head < group; head++)
    for (long i = 0; i < width; i++) output[head * width + i] = narrow(sums[head][i] / masses[head]);
}

void attend(const Element *query, const Element *keys, const Element *values, const int32_t *bounds,
            const int32_t *lengths, const int32_t *table, const float *sinks, Element *output, long rows,
            long table_width, long heads, long kv_heads, long width, long window, double scale, double softcap,
            long threads) {
  long group = heads / kv_heads;
#pragma omp parallel num_threads(threads) if (bounds[rows] * table_width * PAGE_TOKENS * heads * width > PARALLEL_WORK)
  {
    long row = 0;
#pragma omp for schedule(monotonic : dynamic)
    for (long item = 0; item < bounds[rows] * kv_heads; item++) {
      long token = item / kv_heads, kv_head = item % kv_heads;
      while (token >= bounds[row + 1]) row++;
      long end = lengths[row] - (bounds[row + 1] - 1 - token), start = window && end > window ? end - window : 0;
      attend_to_pages(query + item * group * width, keys + kv_head * width, values + kv_head * width,
                      table + row * table_width, sinks ? sinks + kv_head * group : 0, output + item * group * width,
                      start, end, group, kv_heads * width, width, scale, softcap);
    }
  }
}

/* Matrix products with few rows. BLAS would first copy the weight into its own layout, which takes as long as the
 * product. These read the weight once, where it is, a tile of its rows at a time, and ask for the next tile meanwhile.
 * If the tiles do not divide the weight, the last one overlaps the one before it. */
enum { DOT_TILE = 4, WIDE_TILE = 6 };

/* For the fewest rows: each sum runs along the inputs. It asks for `asked` rows of the weight at `ahead`. */
INLINE void dot_tile(const Element *input, const Element *weight, const Element *ahead, long asked, Four bias,
                     Element *output, long inputs, long outputs, const int rows) {
  Vector sums[MOST_VECTORS][DOT_TILE] = {0};
  for (long i = 0; i < inputs; i += LANES) {
    for (long part = 0; part < asked; part++) __builtin_prefetch(ahead + i * asked + part * LANES, 0, 2);
    UNROLL for (int row = 0; row < rows; row++)
      UNROLL for (int out = 0; out < DOT_TILE; out++)
        sums[row][out] += load(input + row * inputs + i) * load(weight + out * inputs + i);
  }
  UNROLL for (int row = 0; row < rows; row++) {
    Four results = totals(sums[row]) + bias;
    UNROLL for (int out = 0; out < DOT_TILE; out++) output[row * outputs + out] = narrow(results[out]);
  }
}

static void dot_product(const Element *input, const Element *weight, const Element *bias, Element *output, long rows,
                        long inputs, long outputs) {
  long passes = (rows + MOST_VECTORS - 1) / MOST_VECTORS;
#pragma omp for schedule(static) nowait
  for (long tile = 0; tile < outputs; tile += DOT_TILE) {
    long out = MIN(tile, outputs - DOT_TILE);
    Four offsets = {0};
    if (bias) UNROLL for (int j = 0; j < DOT_TILE; j++) offsets[j] = widen(bias[out + j]);
    for (long pass = 0; pass < passes; pass++) {
      long first = rows * pass / passes, count = rows * (pass + 1) / passes - first;
      long ahead = DOT_TILE * pass / passes, asked = DOT_TILE * (pass + 1) / passes - ahead;
#define DOT(ROWS)                                                                                                      \
  dot_tile(input + first * inputs, weight + out * inputs, weight + (out + 2 * DOT_TILE + ahead) * inputs, asked,       \
           offsets, output + first * outputs + out, inputs, outputs, MIN(ROWS, MOST_VECTORS))
      count == 1 ? DOT(1) : count == 2 ? DOT(2) : count == 3 ? DOT(3) : DOT(4);
    }
  }
}

#ifndef BFLOAT16
/* For more rows: each lane sums for another row. `columns` is the input transposed, [inputs, vectors]. */
INLINE void wide_tile(const Vector *columns, const float *weight, const float *bias, float *output, long rows,
                      long inputs, long outputs, const int vectors) {
  Vector sums[WIDE_TILE][MOST_VECTORS];
  UNROLL for (int out = 0; out < WIDE_TILE; out++)
    UNROLL for (int part = 0; part < vectors; part++) sums[out][part] = (Vector){0} + (bias ? bias[out] : 0);
  for (long i = 0; i < inputs; i += 2) {
    __builtin_prefetch(weight + (inputs + i) * WIDE_TILE, 0, 2);
    UNROLL for (int j = 0; j < 2; j++, columns += vectors)
      UNROLL for (int out = 0; out < WIDE_TILE; out++)
        UNROLL for (int part = 0; part < vectors; part++)
          sums[out][part] += columns[part] * weight[out * inputs + i + j];
  }
  float results[WIDE_TILE][MOST_VECTORS * LANES];
  UNROLL for (int out = 0; out < WIDE_TILE; out++)
    UNROLL for (int part = 0; part < vectors; part++) ((Vector *)results[out])[part] = sums[out][part];
  for (long row = 0; row < MIN(rows, vectors * LANES); row++)
    UNROLL for (int out = 0; out < WIDE_TILE; out++) output[row * outputs + out] = results[out][row];
}

static void wide_product(const float *input, const float *weight, const float *bias, float *output, Vector *scratch,
                         long rows, long inputs, long outputs) {
  long vectors = (rows + LANES - 1) / LANES, passes = (vectors + MOST_VECTORS - 1) / MOST_VECTORS;
  for (long pass = 0; pass < passes; pass++) {
    long first = vectors * pass / passes, count = vectors * (pass + 1) / passes - first;
    float *columns = (float *)(scratch + first * inputs);
#pragma omp for schedule(static)
    for (long start = 0; start < inputs; start += LANES)
      for (long row = 0; row < count * LANES; row++) {
        const float *values = input + MIN(first * LANES + row, rows - 1) * inputs;
        UNROLL for (long i = start; i < start + LANES; i++) columns[i * count * LANES + row] = values[i];
      }
  }
#pragma omp for schedule(static) nowait
  for (long tile = 0; tile < outputs; tile += WIDE_TILE) {
    long out = MIN(tile, outputs - WIDE_TILE);
    for (long pass = 0; pass < passes; pass++) {
      long first = vectors * pass / passes, count = vectors * (pass + 1) / passes - first;
#define WIDE(VECTORS)                                                                                                  \
  wide_tile(scratch + first * inputs, weight + out * inputs, bias ? bias + out : 0,                                    \
            output + first * LANES * outputs + out, rows - first * LANES, inputs, outputs, MIN(VECTORS, MOST_VECTORS))
      count == 1 ? WIDE(1) : count == 2 ? WIDE(2) : count == 3 ? WIDE(3) : WIDE(4);
    }
  }
}
#endif

/* `inputs` is a multiple of 16. `scratch`, for many float32 rows, holds the input with those rounded up likewise. */
void linear(const Element *input, const Element *weight, const Element *bias, Element *output, float *scratch,
            long rows, long inputs, long outputs, long threads) {
#pragma omp parallel num_threads(threads) if (inputs * outputs > PARALLEL_WORK)
#ifndef BFLOAT16
  if (scratch) wide_product(input, weight, bias, output, (Vector *)scratch, rows, inputs, outputs);
  else
#endif
    dot_product(input, weight, bias, output, rows, inputs, outputs);
}
