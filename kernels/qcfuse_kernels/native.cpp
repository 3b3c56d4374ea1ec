// The attention and place kernels for CPUs. native.py compiles this for the local processor, and calls it.
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int LANES = 16, MOST_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, MOST_VECTORS = 2;
#else
constexpr int LANES = 4, MOST_VECTORS = 4;
#endif
constexpr int WIDTH = MOST_VECTORS * LANES;
constexpr int STEP = 4;    // How many accumulators per vector stay in registers.
constexpr int TILE = 64;   // How many keys' scores are held at once, to stay in the L1 cache.
constexpr int AHEAD = 16;  // Prefetch distance in keys. The hardware cannot predict the next slot.
constexpr int LARGEST_HEAD = 512;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f, NONE = -1e30f;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t __attribute__((may_alias)) Word;  // A float, or two neighbouring bfloat16s.
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

struct BFloat {
    uint16_t bits;
    BFloat(float number) {
        uint32_t whole;
        memcpy(&whole, &number, 4);
        bits = number == number ? (whole + 0x7fff + (whole >> 16 & 1)) >> 16 : 0x7fc0;
    }
    operator float() const {
        uint32_t whole = uint32_t(bits) << 16;
        float number;
        memcpy(&number, &whole, 4);
        return number;
    }
};

// A tensor of [rows, heads, head size].
struct View {
    void *data;
    int64_t rows, heads, size, row_stride, head_stride, is_bfloat;
    template <class T> T *at(int64_t row, int64_t head) const {
        return (T *)data + row * row_stride + head * head_stride;
    }
    bool holds(const int64_t *slots, int64_t count) const {
        bool all = true;
        for (int64_t i = 0; i < count; i++) all &= uint64_t(slots[i]) < uint64_t(rows);
        return all;
    }
};

// 2 ** power, for powers of at most 0, from TERMS terms of the Taylor series.
template <int TERMS> static inline Floats two_to(Floats power) {
    constexpr float ROUNDER = 3 << 22;
    Floats shifted = power + ROUNDER, rest = power - (shifted - ROUNDER), sum = Floats{} + 1;
    float factors[TERMS] = {1};
    for (int i = 1; i < TERMS; i++) factors[i] = factors[i - 1] * LN_2 / i;
    sum *= factors[TERMS - 1];
    for (int i = TERMS - 2; i >= 0; i--) sum = sum * rest + factors[i];
    return power < -100 ? Floats{} : sum * (Floats)(((Words)shifted + 127) << 23);
}

// The soft cap: cap * tanh(scores / cap).
static inline Floats squeezed(Floats scores, float cap) {
    Floats decay = two_to<7>((scores < 0 ? scores : -scores) * (2 * LOG2_E / cap));
    Floats size = cap * (1 - decay) / (1 + decay);
    return scores < 0 ? -size : size;
}

// The matrix product of both kernels: sums[i] += sum over k of vectors[k] * words[i][k * stride].
template <class T, int N>
static inline void multiply(Floats (&sums)[STEP][N], const Words (*vectors)[N], const Word *const *words,
                            int64_t stride, int depth) {
    for (int k = 0; k < depth; k++) {
        Words held[N];
#pragma GCC unroll 4
        for (int n = 0; n < N; n++) {
            held[n] = vectors[k][n];
#ifdef __AVX512F__
            asm("" : "+v"(held[n]));  // Pin it in a register, or the compiler reloads it for each product.
#endif
        }
#pragma GCC unroll 4
        for (int i = 0; i < STEP; i++) {
            Words word = Words{} + words[i][k * stride];
#pragma GCC unroll 4
            for (int n = 0; n < N; n++)
                if constexpr (sizeof(T) == 4) sums[i][n] += (Floats)held[n] * (Floats)word;
#ifdef __AVX512BF16__
                else sums[i][n] = _mm512_dpbf16_ps(sums[i][n], (__m512bh)held[n], (__m512bh)word);
#endif
        }
    }
}

struct Attention {
    View queries, keys, values, result;
    const int64_t *positions, *slots;
    const float *sinks;
    int64_t window;
    float scale, cap;
};

// Attention for N vectors of queries that share one KV head. Each SIMD lane holds one (row, query head). So
// keys are read in place, and the online softmax over tiles of keys never has to add across lanes.
// Scores are in base 2.
template <class T, int N> class Block {
    static constexpr int PACKED = 4 / sizeof(T), TERMS = PACKED == 1 ? 7 : 5;
    const Attention &work;
    const int head, first, count, size, group;
    int end, reach;
    Ints positions[N];
    Floats top[N], total[N], scores[TILE][N], attended[LARGEST_HEAD][N];
    Words asked[LARGEST_HEAD / PACKED][N], weights[TILE / PACKED][N];
    Word values[TILE / PACKED * LARGEST_HEAD];

    // A tile that runs past the end repeats the last key, which is masked for every row.
    int64_t slot(int position) const { return work.slots[position < end ? position : end - 1]; }

    void read_queries() {
        for (int lane = 0; lane < N * LANES; lane++) {
            const int query = first + (lane < count ? lane : count - 1), n = lane / LANES, l = lane % LANES;
            const int row = query / group, own_head = head * group + query % group;
            const Word *words = (Word *)work.queries.at<T>(row, own_head);
            for (int k = 0; k < size / PACKED; k++) asked[k][n][l] = words[k];
            positions[n][l] = work.positions[row];
            top[n][l] = work.sinks ? work.sinks[own_head] * LOG2_E : NONE;
            total[n][l] = work.sinks ? 1 : 0;
        }
    }

    void score(int start, int length) {
        const float scale = work.scale * LOG2_E, cap = work.cap * LOG2_E;
        for (int key = 0; key < length; key += STEP) {
            Floats sums[STEP][N] = {};
            const Word *words[STEP];
            for (int i = 0; i < STEP; i++) words[i] = (Word *)work.keys.at<T>(slot(start + key + i), head);
            for (int i = 0; i < STEP && LANES == 16; i++)  // Prefetching pays only with AVX-512.
                for (int j = 0; j < size; j += 64 / sizeof(T)) {
                    __builtin_prefetch(work.keys.at<T>(slot(start + key + i + AHEAD), head) + j);
                    __builtin_prefetch(work.values.at<T>(slot(start + key + i), head) + j);
                }
            multiply<T>(sums, asked, words, 1, size / PACKED);
            for (int i = 0; i < STEP; i++)
                for (int n = 0; n < N; n++) scores[key + i][n] = sums[i][n] * scale;
        }
        const bool all_seen = start + length <= positions[0][0] + 1 && start >= end - reach;
        if (cap || !all_seen)
            for (int key = 0; key < length; key++)
                for (int n = 0; n < N; n++) {
                    const Ints seen = (Words)(positions[n] - (start + key)) < uint32_t(reach);
                    scores[key][n] = seen ? (cap ? squeezed(scores[key][n], cap) : scores[key][n]) : 2 * NONE;
                }
    }

    // One step of the online softmax. `fading` gets the factor that rescales the earlier tiles' weights.
    void weigh(int length, Floats (&fading)[N]) {
        for (int n = 0; n < N; n++) {
            Floats highest = top[n];
            for (int key = 0; key < length; key++)
                highest = scores[key][n] > highest ? scores[key][n] : highest;
            fading[n] = two_to<7>(top[n] - highest);
            Floats sum = total[n] * fading[n];
            for (int key = 0; key < length; key += PACKED) {
                const Floats weight = two_to<TERMS>(scores[key][n] - highest);
                sum += weight;
                if constexpr (PACKED == 1) weights[key][n] = (Words)weight;
                else {
                    const Floats next = two_to<TERMS>(scores[key + 1][n] - highest);
                    sum += next;
                    weights[key / 2][n] =
                        ((Words)weight + 0x8000) >> 16 | (((Words)next + 0x8000) & 0xffff0000);
                }
            }
            top[n] = highest;
            total[n] = sum;
        }
    }

    void read_values(int start, int length) {
        const int numbers = size;
        for (int key = 0; key < length; key += PACKED) {
            const T *value = work.values.at<T>(slot(start + key), head);
            if constexpr (PACKED == 1) memcpy(values + key * numbers, value, 4 * numbers);
            else {
                const T *next = work.values.at<T>(slot(start + key + 1), head);
                Word *pairs = values + key / 2 * numbers;
                for (int j = 0; j < numbers; j++) pairs[j] = value[j].bits | Word(next[j].bits) << 16;
            }
        }
    }

    void add_values(int length, const Floats (&fading)[N]) {
        for (int j = 0; j < size; j += STEP) {
            Floats sums[STEP][N];
            const Word *words[STEP];
            for (int i = 0; i < STEP; i++) {
                words[i] = values + j + i;
                for (int n = 0; n < N; n++) sums[i][n] = attended[j + i][n] * fading[n];
            }
            multiply<T>(sums, weights, words, size, length / PACKED);
            for (int i = 0; i < STEP; i++)
                for (int n = 0; n < N; n++) attended[j + i][n] = sums[i][n];
        }
    }

    void write_result() const {
        for (int lane = 0; lane < count; lane++) {
            const int query = first + lane, n = lane / LANES, l = lane % LANES;
            T *out = work.result.at<T>(query / group, head * group + query % group);
            const float share = 1 / total[n][l];
            for (int j = 0; j < size; j++) out[j] = attended[j][n][l] * share;
        }
    }

  public:
    Block(const Attention &work, int head, int first, int count)
        : work(work), head(head), first(first), count(count), size(work.keys.size),
          group(work.queries.heads / work.keys.heads) {}

    __attribute__((noinline)) void run() {
        read_queries();
        memset(attended, 0, size * sizeof attended[0]);
        end = positions[N - 1][LANES - 1] + 1;
        reach = work.window && work.window < end ? work.window : end;
        for (int start = positions[0][0] < reach ? 0 : positions[0][0] - reach + 1; start < end;
             start += TILE) {
            const int length = end - start < TILE ? (end - start + STEP - 1) / STEP * STEP : TILE;
            Floats fading[N];
            score(start, length);
            weigh(length, fading);
            read_values(start, length);
            add_values(length, fading);
        }
        write_result();
    }
};

// Run `count` queries in the smallest Block that holds them.
template <class T, int N = MOST_VECTORS>
void attend_to(const Attention &work, int head, int first, int count) {
    if constexpr (N > 1)
        if (count <= (N - 1) * LANES) return attend_to<T, N - 1>(work, head, first, count);
    Block<T, N>(work, head, first, count).run();
}

struct Placing {
    View stored, pool;
    const int64_t *slots;
    const Word *features;
    const Words (*map)[MOST_VECTORS];
    const float *cos, *sin;
    int64_t depth, angle_heads, pairs, start, interleaved;

    // Place STEP tokens. `features` is [tokens, depth], and `map` is [runs of WIDTH numbers, depth].
    template <class Stored, class T> void tokens(int64_t first) const {
        const int runs = (pool.heads * pool.size + WIDTH - 1) / WIDTH;
        Floats shifts[STEP][runs][MOST_VECTORS];
        const Word *words[STEP];
        for (int i = 0; i < STEP; i++)
            words[i] = features + (first + i < stored.rows ? first + i : first) * depth;
        for (int run = 0; run < runs; run++) {
            Floats sums[STEP][MOST_VECTORS] = {};
            multiply<T>(sums, map + run * depth, words, 1, depth);
            for (int i = 0; i < STEP; i++)
                for (int n = 0; n < MOST_VECTORS; n++) shifts[i][run][n] = sums[i][n];
        }
        for (int i = 0; i < STEP && first + i < stored.rows; i++)
            token<Stored, T>(first + i, (float *)shifts[i]);
    }

    template <class Stored, class T> void token(int64_t token, float *numbers) const {
        const int size = pool.size;
        for (int head = 0; head < pool.heads; head++) {
            float *own = numbers + head * size, *run = own + start;
            const Stored *in = stored.at<Stored>(token, head);
            for (int j = 0; j < size; j++) own[j] += in[j];
            const int64_t angles = (token * angle_heads + head % angle_heads) * pairs;
            auto turn = [&](float &low, float &high, int pair) {
                const float x = low, y = high, c = cos[angles + pair], s = sin[angles + pair];
                low = x * c - y * s, high = y * c + x * s;
            };
            if (interleaved)
                for (int i = 0; i < pairs; i++) turn(run[2 * i], run[2 * i + 1], i);
            else
                for (int i = 0; i < pairs; i++) turn(run[i], run[pairs + i], i);
            T *out = pool.at<T>(slots[token], head);
            for (int j = 0; j < size; j++) out[j] = own[j];
        }
    }
};

extern "C" int width() { return WIDTH; }

extern "C" bool has_bfloat() {
#ifdef __AVX512BF16__
    return true;
#endif
    return false;
}

// `attend` and `place` return false, and do nothing, if a slot is outside the pool.
extern "C" bool attend(const Attention *work, int threads) {
    const int64_t rows = work->queries.rows, heads = work->keys.heads,
                  queries = rows * work->queries.heads / heads;
    const int64_t blocks = (queries + WIDTH - 1) / WIDTH;
    if (!work->keys.holds(work->slots, work->positions[rows - 1] + 1)) return false;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < heads * blocks; task++) {
        const int64_t first = (blocks - 1 - task % blocks) * WIDTH;  // Start with the costliest blocks.
        const int count = queries - first < WIDTH ? queries - first : WIDTH;
        if (work->queries.is_bfloat) attend_to<BFloat>(*work, task / blocks, first, count);
        else attend_to<float>(*work, task / blocks, first, count);
    }
    return true;
}

extern "C" bool place(const Placing *work, int threads) {
    if (!work->pool.holds(work->slots, work->stored.rows)) return false;
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < work->stored.rows; first += STEP)
        if (!work->pool.is_bfloat) work->tokens<float, float>(first);
        else if (work->stored.is_bfloat) work->tokens<BFloat, BFloat>(first);
        else work->tokens<float, BFloat>(first);
    return true;
}
