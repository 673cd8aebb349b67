
// Contract. At each position `mixer_suggest` and then `mixer_predict` fix one distribution, and neither is given the
// target. `mixer_update` returns the target's nats under it and only then learns. With network probability p:
//     mixed(t) = [p(t) * boost(t) + sum of weight(pool) * pool(t)] / normaliser
// Each candidate has its own boost and all other tokens share one. Counts reach the result only through the gate's
// choice of boosts and weights, so a collision or an eviction can cost bits but cannot break the sum to 1.
#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined __AVX512F__ && !defined __clang__
#pragma GCC target "prefer-vector-width=512"
#endif

#define EACH(index, count) for (int index = 0; index < (count); index++)
#define EACH_LANE(index, count) _Pragma("GCC unroll 1") EACH(index, count)  // unrolled, it would not vectorize
#define EACH_CANDIDATE EACH_LANE(c, CANDIDATES)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
    CANDIDATES = 16, POOLS = 3, OPTIONS = CANDIDATES + 1 + POOLS,  // what the gate weighs; the 1 is all other tokens
    CONTEXTS = 15, DOCUMENT_CONTEXTS = 7, LONGEST_CONTEXT = 16, FOLLOWERS = 7, PROPOSALS = 32,
    TALLIES = 6, STREAM_TALLIES = 3, TRENDS = 3, PPM_BYTES = 3, MAX_ORDER = 6, MAX_VOCAB = 1 << 16,
    FEATURES = 2 * CONTEXTS + TALLIES + 12, SHARED = 2 * CONTEXTS + 2 * TRENDS + 4, HIDDEN = 32, BLOCK = 8, BATCH = 64,
    // Entries in the tables that gain nothing from more, and are fast only while they stay in cache.
    PPM_NODES = 1 << 15, FEW_TALLIES = 1 << 14, MANY_TALLIES = 1 << 18, DOCUMENT_PAIRS = 1 << 15, EXAMPLES = 1 << 15,
};

typedef struct {
    double cache_alpha, cache_tau, cache_power, log_vocab, lambda_hi, lambda_lo, threshold;
    int64_t memory_bytes, bos, first_token, order, use_gate, starts[MAX_VOCAB + 1];
    uint8_t bytes[];  // token t is bytes[starts[t]] up to bytes[starts[t + 1]]
} Settings;

static uint64_t extend(uint64_t hash, uint64_t value) {
    hash = (hash + value + 1) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 29;
}

static inline uint32_t extend32(uint32_t hash, uint32_t value) {
    hash = (hash + value + 1) * 0x9E3779B1u;
    return hash ^ hash >> 15;
}

// These two vectorize, as libm's do not. They only shape features and boosts, which need not be exact.
static inline float rough_log(float x) {
    union { float real; int32_t bits; } whole = {x}, mantissa = {.bits = (whole.bits & 0x7FFFFF) | 0x3F800000};
    return whole.bits * 8.262958e-8f - 88.02969f + 0.24f * (mantissa.real - 1) * (2 - mantissa.real);
}

static inline float rough_exp(float x) {
    x = 1 + MAX(-20, MIN(x, 20)) / 256;
    EACH(i, 8) x *= x;
    return x;
}

// ---- Exact counts, for the two published formulas. A new epoch empties the table, and a full one stops counting.

typedef struct { uint64_t key; uint32_t epoch, count, distinct, top; } Count;
typedef struct { Count *slots; uint64_t size, used; uint32_t epoch; } Counts;

// A context's count of one symbol or, for symbol -1, its totals.
static Count *count_of(const Counts *table, uint64_t context, int symbol) {
    uint64_t key = (context << 9) + symbol + 1, at = extend(0, key) % table->size;
    while (table->slots[at].epoch == table->epoch && table->slots[at].key != key) at = (at + 1) % table->size;
    if (table->slots[at].epoch != table->epoch) table->slots[at] = (Count){.key = key};
    return &table->slots[at];
}

static Count *count_once(Counts *table, uint64_t context, int symbol) {
    Count *entry = count_of(table, context, symbol);
    entry->epoch = table->epoch;
    table->used += !entry->count++;
    return entry;
}

static int count_symbol(Counts *table, uint64_t context, int symbol) {
    if (table->used > table->size / 4 * 3) return 0;
    Count *totals = count_once(table, context, -1);
    uint32_t count = count_once(table, context, symbol)->count;
    totals->distinct += count == 1;
    totals->top = MAX(totals->top, count);
    return 1;
}

// NO CODE LENGTH. Adds the nats of the published mixture, and of its PPM (method C) alone. Returns 0 if memory fills.
int spread_score(const Settings *settings, Count *memory, const int32_t *targets, const int32_t *byte_counts,
                 const double *nats, int count, double *totals) {
    Counts table = {memory, settings->memory_bytes / sizeof(Count), 0, 1};
    uint64_t history = 0;
    int depth = 0;
    EACH(i, count) EACH(at, byte_counts[i]) {
        int byte = settings->bytes[settings->starts[targets[i] + 1] - byte_counts[i] + at];
        double confidence = 0, escape = 1, alone = 0;
        for (int order = depth; order >= 0; order--) {
            uint64_t marker = 1ull << 8 * order, context = marker | (history & (marker - 1));
            Count seen = *count_of(&table, context, -1);
            if (seen.count && !alone) {
                double mass = (double)seen.count + seen.distinct;
                if (!confidence) confidence = seen.top / mass;
                alone = escape * count_of(&table, context, byte)->count / mass;
                escape *= seen.distinct / mass;
            }
            if (!count_symbol(&table, context, byte)) return 0;
        }
        if (!alone) alone = escape / 256;
        double lambda = confidence >= settings->threshold ? settings->lambda_lo : settings->lambda_hi;
        totals[0] -= log(lambda * exp(-nats[i] / byte_counts[i]) + (1 - lambda) * alone);
        totals[1] -= log(alone);
        history = history << 8 | byte;
        depth += depth < settings->order;
    }
    return 1;
}

// ---- PPM-D over the document's bytes. A node is a string: COUNT as a symbol, TOTAL and DISTINCT as a context.

typedef uint64_t Node;  // four fields in one word, since a struct of them does not vectorize
enum { CHECK = 0, COUNT = 16, TOTAL = 32, DISTINCT = 48 };
#define FIELD(node, shift) ((int)(node >> shift) & UINT16_MAX)
typedef struct { Node nodes[PPM_NODES]; uint32_t hashes[MAX_ORDER + 2]; } Ppm;  // hashes[k]: of the last k bytes

static Node *ppm_claim(Ppm *ppm, uint32_t hash) {
    Node *node = &ppm->nodes[hash % PPM_NODES];
    *node = (uint16_t)*node == hash >> 16 ? *node : hash >> 16;
    return node;
}

static void ppm_update(Ppm *ppm, int order, int byte) {
    for (; order >= 0; order--) {
        Node *context = ppm_claim(ppm, ppm->hashes[order]);
        Node *symbol = ppm_claim(ppm, ppm->hashes[order + 1] = extend32(ppm->hashes[order], byte));
        if (FIELD(*context, TOTAL) == UINT16_MAX) continue;
        *context += 1ull << TOTAL | (Node)!FIELD(*symbol, COUNT) << DISTINCT;
        *symbol += 1 << COUNT;
    }
}

// The probability of each candidate's first bytes. Every order adds to it, so that no candidate ever branches.
static void ppm_predict(const Ppm *ppm, int order, const uint32_t *heads, const int *lengths, float *restrict probs) {
    uint32_t hashes[PPM_BYTES + 1][MAX_ORDER + 2][CANDIDATES];  // [bytes appended][length of the string]
    Node nodes[PPM_BYTES + 1][MAX_ORDER + 2][CANDIDATES];
    EACH(at, PPM_BYTES + 1) EACH(k, order + 1 + (at > 0)) {
        uint32_t *hash = hashes[at][k], known = ppm->hashes[k];
        Node node = ppm->nodes[known % PPM_NODES];
        if (!at || !k) {
            EACH_CANDIDATE hash[c] = known, nodes[at][k][c] = node;
        } else {
            EACH_CANDIDATE hash[c] = extend32(hashes[at - 1][k - 1][c], heads[c] >> 8 * (at - 1) & 255);
            EACH(c, CANDIDATES) nodes[at][k][c] = ppm->nodes[hash[c] % PPM_NODES];
        }
    }
    EACH_CANDIDATE probs[c] = 1;
    EACH(at, PPM_BYTES) {
        float blend[CANDIDATES];
        EACH_CANDIDATE blend[c] = 1 / 256.f;
        EACH(k, order + 1) EACH_CANDIDATE {
            Node context = nodes[at][k][c], symbol = nodes[at + 1][k + 1][c];
            float total = FIELD(context, TOTAL) * (FIELD(context, CHECK) == (int)(hashes[at][k][c] >> 16));
            float count = FIELD(symbol, COUNT) * (FIELD(symbol, CHECK) == (int)(hashes[at + 1][k + 1][c] >> 16));
            float mass = MAX(2 * MIN(count, total) - 1, 0) + FIELD(context, DISTINCT) * blend[c];
            blend[c] = total > 0 ? mass / (2 * total) : blend[c];
        }
        EACH_CANDIDATE probs[c] *= at < lengths[c] ? blend[c] : 1;
    }
}

// ---- Token contexts. They need nothing from the network, so they can run ahead of it and propose candidates.

typedef struct {
    uint32_t check, seen_at;
    uint16_t tokens[FOLLOWERS], total;  // the latest follower first
    uint8_t counts[FOLLOWERS];
} Bucket;

typedef struct {
    Bucket *tables[2];  // the document's is small, to stay in cache; the stream's takes most of the memory
    uint64_t pairs[2], hashes[CONTEXTS], last[LONGEST_CONTEXT + 1], words[3], document;
    uint32_t position;
    uint8_t places[MAX_VOCAB];  // where `mixer_suggest` last listed each token
} Proposer;

static Bucket *pair_of(const Proposer *proposer, int context) {
    int table = context >= DOCUMENT_CONTEXTS;
    return proposer->tables[table] + 2 * ((proposer->hashes[context] >> 32) * proposer->pairs[table] >> 32);
}

// A context's bucket or, if it has none, the older of its two places.
static Bucket *bucket_of(const Proposer *proposer, int context) {
    Bucket *pair = pair_of(proposer, context);
    uint32_t check = proposer->hashes[context];
    return pair + ((pair[0].check != check) & ((pair[1].check == check) | (pair[1].seen_at < pair[0].seen_at)));
}

static void bucket_add(Bucket *bucket, int token) {
    uint16_t *tokens = bucket->tokens;
    uint8_t *counts = bucket->counts;
    int rank = 0;
    while (rank < FOLLOWERS - 1 && counts[rank] && tokens[rank] != token) rank++;
    if (tokens[rank] != token && rank && counts[rank] > counts[rank - 1]) rank--;  // evict the rarer of the last two
    int count = tokens[rank] == token ? counts[rank] : 0;
    EACH(i, FOLLOWERS - 1) {
        int to = FOLLOWERS - 1 - i, from = to - (to <= rank);
        tokens[to] = tokens[from], counts[to] = counts[from];
    }
    tokens[0] = token, counts[0] = count + 1;
    if (++bucket->total < UINT8_MAX - FOLLOWERS) return;
    bucket->total /= 2;
    EACH(i, FOLLOWERS) counts[i] -= counts[i] / 2;
}

static void proposer_advance(Proposer *proposer, const Settings *settings, int token) {
    uint64_t *last = proposer->last, *words = proposer->words, skipped = last[1], ending = 0;
    if (token == settings->bos) proposer->document++, words[0] = 0;
    // Words ignore case and how they were split into tokens. words[0] is the one that is still open.
    for (int64_t at = settings->starts[token]; at < settings->starts[token + 1]; at++) {
        unsigned byte = settings->bytes[at], in_word = byte >= 128 || (byte | 32) - 'a' < 26 || byte - '0' < 10;
        if (!in_word && words[0]) words[2] = words[1], words[1] = words[0];
        words[0] = in_word ? extend(words[0], byte | 32) : 0;
        ending = in_word ? 0 : byte;
    }
    for (int order = LONGEST_CONTEXT; order; order--) last[order] = extend(last[order - 1], token);
    uint64_t word = words[0] + ending, two_words = extend(word, 3 * words[1]);
    uint64_t contexts[CONTEXTS] = {
        last[6], last[3], last[2], two_words, word, last[1], words[0] ? words[1] : skipped,
        last[LONGEST_CONTEXT], last[6], extend(two_words, 3 * words[2]), last[3], two_words, last[2], word, last[1],
    };
    EACH(i, CONTEXTS) {
        proposer->hashes[i] = extend(contexts[i], i + (i < DOCUMENT_CONTEXTS) * CONTEXTS * proposer->document);
        __builtin_prefetch(pair_of(proposer, i));
    }
}

// ---- The gate: one hidden layer, the same for each candidate, learnt from nothing on what is already scored.

typedef float Row[HIDDEN] __attribute__((aligned(64)));
typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__), may_alias));
typedef struct {
    _Alignas(Row) float own[FEATURES][CANDIDATES];
    float shared[SHARED];                       // the features of the position
    float prior[OPTIONS], likelihood[OPTIONS];  // each option's mass before its boost, and the target's part of that
} Example;
typedef struct { Row own[FEATURES], shared[SHARED], readout[SHARED], others[1 + POOLS]; } Weights;
typedef struct { Row hidden[CANDIDATES + 1], readout; float boosts[OPTIONS]; double normaliser; } Pass;
typedef struct {
    Weights live, average, gradient, variance;  // `live` learns, and its steadier `average` predicts
    Example *examples, *next;                   // a ring, for replay; the place of this position
    uint64_t capacity, seen, trained, random;
    float credit;
} Gate;

// out[row] += sum of left[row, term] * right[term]. BLOCK sums at a time stay in registers, so it must divide `rows`.
static inline void multiply_add(Row *out, int rows, const float *left, int row_step, int step, Row *right, int terms) {
    for (int row = 0; row < rows; row += BLOCK) EACH(part, (int)(sizeof(Row) / (sizeof(Vector)))) {
        Vector sums[BLOCK];
        EACH(i, BLOCK) sums[i] = ((Vector *)out[row + i])[part];
        EACH(term, terms) EACH(i, BLOCK)
            sums[i] += left[(row + i) * row_step + term * step] * ((Vector *)right[term])[part];
        EACH(i, BLOCK) ((Vector *)out[row + i])[part] = sums[i];
    }
}

static void gate_forward(Weights *weights, const Example *example, Pass *restrict pass) {
    Row base = {0}, readout = {0}, *hidden = pass->hidden;
    // The position also chooses how the hidden units are read: how far each source is to be trusted here.
    EACH(i, SHARED) EACH(j, HIDDEN) {
        base[j] += example->shared[i] * weights->shared[i][j];
        readout[j] += example->shared[i] * weights->readout[i][j];
    }
    memcpy(pass->readout, readout, sizeof(Row));
    EACH(c, CANDIDATES + 1) memcpy(hidden[c], base, sizeof(Row));  // the last row serves all the other options
    multiply_add(hidden, CANDIDATES, example->own[0], 1, CANDIDATES, weights->own, FEATURES);
    EACH(c, CANDIDATES + 1) EACH(j, HIDDEN) hidden[c][j] = MAX(hidden[c][j], 0);
    EACH(i, OPTIONS) {
        const float *reader = i < CANDIDATES ? readout : weights->others[i - CANDIDATES];
        float sums[BLOCK] = {0};  // several, since the compiler may not reorder one
        EACH(part, HIDDEN / BLOCK) EACH_LANE(j, BLOCK)
            sums[j] += hidden[MIN(i, CANDIDATES)][part * BLOCK + j] * reader[part * BLOCK + j];
        pass->boosts[i] = 0;
        EACH(j, BLOCK) pass->boosts[i] += sums[j];
    }
    pass->normaliser = 0;
    EACH(i, OPTIONS) pass->boosts[i] = rough_exp(pass->boosts[i]);
    EACH(i, OPTIONS) pass->normaliser += (double)example->prior[i] * pass->boosts[i];
}

// RMSProp with weight decay. The rate falls as the root of the steps, and both averages lengthen with them.
static void gate_step(Gate *gate, float steps) {
    const float decay = 0.05f, rate = 0.005f / sqrtf(1 + steps / 300);
    const float forget = MAX(1 / steps, 0.002f), follow = MAX(30 / (steps + 30), 0.02f);
    float *live = (float *)&gate->live, *average = (float *)&gate->average;
    float *gradient = (float *)&gate->gradient, *variance = (float *)&gate->variance;
    EACH(i, (int)(sizeof(Weights) / sizeof(float))) {
        variance[i] += forget * (gradient[i] * gradient[i] + 1e-6f - variance[i]);
        live[i] -= rate * (gradient[i] / sqrtf(variance[i]) + decay * live[i]);
        average[i] += follow * (live[i] - average[i]);
        gradient[i] = 0;
    }
}

static void gate_train(Gate *gate, const Example *example) {
    Pass pass;
    Row errors[CANDIDATES + 1] = {0}, readout_error = {0};
    Weights *gradient = &gate->gradient;
    float hit = 1e-30f;  // so that a target which the network ruled out divides by no zero
    gate_forward(&gate->live, example, &pass);
    EACH(i, OPTIONS) hit += pass.boosts[i] * example->likelihood[i];
    EACH(i, OPTIONS) {
        float error = pass.boosts[i] * (example->prior[i] / (float)pass.normaliser - example->likelihood[i] / hit);
        int row = MIN(i, CANDIDATES), other = i - CANDIDATES;
        float *reader = other < 0 ? pass.readout : gate->live.others[other];
        float *reader_error = other < 0 ? readout_error : gradient->others[other];
        EACH(j, HIDDEN) errors[row][j] += (pass.hidden[row][j] > 0) * error * reader[j];
        EACH(j, HIDDEN) reader_error[j] += error * pass.hidden[row][j];
    }
    multiply_add(gradient->own, FEATURES, example->own[0], CANDIDATES, 1, errors, CANDIDATES);
    EACH(c, CANDIDATES) EACH(j, HIDDEN) errors[CANDIDATES][j] += errors[c][j];
    multiply_add(gradient->shared, SHARED, example->shared, 1, 0, errors + CANDIDATES, 1);
    multiply_add(gradient->readout, SHARED, example->shared, 1, 0, &readout_error, 1);
    if (++gate->trained % BATCH == 0) gate_step(gate, gate->trained / BATCH);
}

// A young gate has most to learn, so it also replays earlier positions. An old one trains on a sample of the new.
static void gate_learn(Gate *gate) {
    const float young_passes = 3, old_passes = 0.08f, age = gate->seen++ / 250e3f;
    const float passes = old_passes + young_passes / (1 + age * age);
    const Example *example = gate->next;
    for (gate->credit += passes; gate->credit >= 1; gate->credit--) {
        gate_train(gate, example);
        gate->random = extend(gate->random, 0);
        example = &gate->examples[gate->random % MIN(gate->seen, gate->capacity)];
    }
    // Once nothing is replayed, one example is written over and over, and so stays in cache.
    if (passes > 1) gate->next = &gate->examples[gate->seen % gate->capacity];
}

// ---- The mixer.

// How often a token came in some context, against how often the network expected it: the network's bias there.
typedef struct { uint32_t check; float observed, expected; } Tally;
// A pool is a distribution over the tokens that surprised the network. It lets the mixer reach beyond the candidates.
enum { WORD_REST_POOL, WORD_START_POOL, STREAM_POOL };  // the first two are the document's
typedef struct { uint32_t count, document, in_document, seen_at; double pooled[POOLS]; } Usage;
typedef struct { float target_log_prob, entropy, tail, tokens[CANDIDATES], probs[CANDIDATES]; } Evidence;

typedef struct {
    Proposer proposer;
    const Settings *settings;
    Gate gate;
    Pass pass;
    Ppm ppm;
    Counts bigrams;
    Tally *tallies, *touched[TALLIES][CANDIDATES];
    Usage usage[MAX_VOCAB];
    double pool_totals[POOLS], cache_seen, cache_weight;
    float entropy, trends[2][TRENDS];  // of late, at several paces: the network's surprise, and the mixer's gain
    int candidates[CANDIDATES];
    uint32_t position, document, document_start, previous, tally_mask;
} Mixer;

// Writes the next feature. The numbers in each only bring it to about unit size, which the gate's first steps need.
#define FEATURE(value) do { EACH_CANDIDATE (*own)[c] = (value); own++; } while (0)
typedef float (*Features)[CANDIDATES];

static Features describe_contexts(Mixer *mixer, const Bucket *buckets, const float *probs, Features restrict own) {
    float *shared = mixer->gate.next->shared;
    EACH(i, CONTEXTS) {
        const Bucket *bucket = &buckets[i];
        float shares[CANDIDATES] = {0}, scale = 1 / (bucket->total + 1.5f);
        EACH(rank, FOLLOWERS) {
            float share = bucket->counts[rank] * scale;
            int token = bucket->tokens[rank];
            EACH_CANDIDATE shares[c] += mixer->candidates[c] == token ? share : 0;
        }
        FEATURE(2 * shares[c]);
        FEATURE(rough_log(1 + shares[c] / (probs[c] + 1e-3f)) / 4);
        shared[i] = bucket->total;
        shared[CONTEXTS + i] = (bucket->total > 0) * (mixer->position - bucket->seen_at + 1);
    }
    EACH_LANE(i, 2 * CONTEXTS) shared[i] = rough_log(1 + shared[i]) * (i < CONTEXTS ? 0.15f : 0.04f);
    return own;
}

static Features describe_usage(const Mixer *mixer, const float *probs, Features restrict own) {
    float counts[CANDIDATES], locals[CANDIDATES], gaps[CANDIDATES];
    EACH_CANDIDATE {
        const Usage *usage = &mixer->usage[mixer->candidates[c]];
        counts[c] = usage->count, gaps[c] = mixer->position - usage->seen_at + 1;
        locals[c] = (usage->document == mixer->document) * usage->in_document;
    }
    FEATURE(rough_log((counts[c] + 0.5f) / (mixer->position + 1e3f)) / 3 + 2);
    FEATURE(rough_log(1 + locals[c]) / 2);
    FEATURE(rough_log(1 + locals[c] / (mixer->position - mixer->document_start + 20.f) / (probs[c] + 1e-4f)));
    FEATURE(locals[c] ? 2 - rough_log(gaps[c]) / 4 : 0);
    FEATURE(gaps[c] == 1);
    return own;
}

// The tallies' contexts are none, the previous token and the network's favourite: in the stream, then the document.
static void find_tallies(Mixer *mixer, int favourite, uint32_t (*restrict hashes)[CANDIDATES]) {
    uint32_t contexts[STREAM_TALLIES] = {0, extend(1 << 20, mixer->previous), extend(1 << 21, favourite)};
    EACH(i, TALLIES) {
        uint32_t context = contexts[i % STREAM_TALLIES] + (i < STREAM_TALLIES ? 0 : extend(0, mixer->document));
        uint32_t mask = mixer->tally_mask & (i && i < STREAM_TALLIES ? MANY_TALLIES - 1 : FEW_TALLIES - 1);
        EACH_CANDIDATE hashes[i][c] = extend32(context, mixer->candidates[c]);
        EACH(c, CANDIDATES) __builtin_prefetch(mixer->touched[i][c] = &mixer->tallies[hashes[i][c] & mask]);
    }
}

static void describe(Mixer *mixer, const Evidence *network, const Bucket *buckets, Example *example) {
    const Settings *settings = mixer->settings;
    const float *probs = network->probs, tail = network->tail;
    float spelt[CANDIDATES], spaced_mass = 0, observed[TALLIES][CANDIDATES], expected[TALLIES][CANDIDATES];
    int *tokens = mixer->candidates, lengths[CANDIDATES], best = 0;
    uint32_t heads[CANDIDATES], hashes[TALLIES][CANDIDATES];
    EACH_CANDIDATE tokens[c] = network->tokens[c], example->prior[c] = probs[c];
    EACH_CANDIDATE {
        const int64_t *start = &settings->starts[tokens[c]];
        const uint8_t *bytes = settings->bytes + *start;
        lengths[c] = start[1] - *start, heads[c] = bytes[0] | bytes[1] << 8 | bytes[2] << 16;
        spaced_mass += (bytes[0] == ' ') * probs[c];
        best = probs[c] > probs[best] ? c : best;
    }
    find_tallies(mixer, tokens[best], hashes);  // first, so that they arrive from memory while the rest is done
    ppm_predict(&mixer->ppm, settings->order, heads, lengths, spelt);
    Features restrict own = describe_usage(mixer, probs, describe_contexts(mixer, buckets, probs, example->own));
    EACH(i, TALLIES) EACH_CANDIDATE {
        Tally *tally = mixer->touched[i][c];
        float same = tally->check == hashes[i][c];
        observed[i][c] = tally->observed *= same, expected[i][c] = tally->expected *= same;
        tally->check = hashes[i][c];
    }
    FEATURE(rough_log(probs[c] + 1e-7f) / 3 + 1);
    FEATURE(2 * probs[c]);
    FEATURE(rough_log(1.001f - probs[c]) / 2);
    FEATURE(rough_log(spelt[c] + 1e-9f) / 5 + 1);
    FEATURE(rough_log(1 + spelt[c] / (probs[c] + 1e-3f)) / 2);
    FEATURE(rough_log(1 + lengths[c]) - 1.3f);
    FEATURE((heads[c] & 255) == ' ');
    EACH(i, TALLIES) FEATURE(rough_log((observed[i][c] + 1) / (expected[i][c] + 1)));
    float length = mixer->position - mixer->document_start + 1;
    float position[] = {1, network->entropy / 2 - 1.5f, spaced_mass / (1.01f - tail), rough_log(length) / 2 - 3};
    memcpy(example->shared + 2 * CONTEXTS, mixer->trends, sizeof mixer->trends);
    memcpy(example->shared + 2 * CONTEXTS + 2 * TRENDS, position, sizeof position);
    example->prior[CANDIDATES] = tail;
    EACH(i, POOLS) example->prior[CANDIDATES + 1 + i] = mixer->pool_totals[i] ? tail / 50 : 0;
}

// Copies each context's bucket, and lists the first distinct followers, each with its votes in the upper 16 bits.
void mixer_suggest(Mixer *mixer, Bucket *buckets, int32_t *proposals) {
    // A context that is seldom right, or that the network knows well, has a small vote. Their sum fits 15 bits.
    static const float votes[CONTEXTS] = {4096, 2048, 1024, 1024, 128, 256, 64, 4096, 1024, 256, 256, 128, 128, 32, 32};
    Proposer *proposer = &mixer->proposer;
    int32_t listed[CONTEXTS * FOLLOWERS] = {0}, count = 0;
    EACH(i, CONTEXTS) {
        const Bucket *bucket = bucket_of(proposer, i), none = {0};
        buckets[i] = *(bucket = bucket->check == (uint32_t)proposer->hashes[i] ? bucket : &none);
        float scale = votes[i] / (bucket->total + 0.5f);
        for (int rank = 0; rank < FOLLOWERS && bucket->counts[rank]; rank++) {
            int token = bucket->tokens[rank], place = proposer->places[token];
            int known = (place < count) & ((listed[place] & UINT16_MAX) == token);
            proposer->places[token] = place = known ? place : count;
            count += !known;
            listed[place] = (listed[place] | token) + ((int)(bucket->counts[rank] * scale) << 16);
        }
    }
    memcpy(proposals, listed, PROPOSALS * sizeof *listed);
}

void mixer_observe(Mixer *mixer, int token) {
    Proposer *proposer = &mixer->proposer;
    proposer->position++;
    EACH(i, CONTEXTS) {
        Bucket *bucket = bucket_of(proposer, i);
        if (bucket->check != (uint32_t)proposer->hashes[i]) *bucket = (Bucket){.check = proposer->hashes[i]};
        bucket->seen_at = proposer->position;
        bucket_add(bucket, token);
    }
    proposer_advance(proposer, mixer->settings, token);
}

// Never reads `target_log_prob`, which is all of `network` that depends on the target.
void mixer_predict(Mixer *mixer, const Evidence *network, const Bucket *buckets) {
    const Settings *settings = mixer->settings;
    mixer->entropy = network->entropy;
    if (settings->use_gate) {
        describe(mixer, network, buckets, mixer->gate.next);
        gate_forward(&mixer->gate.average, mixer->gate.next, &mixer->pass);
    }
    if (settings->cache_alpha && (mixer->cache_seen = count_of(&mixer->bigrams, mixer->previous << 8, -1)->count)) {
        double doubt = pow(MAX(0, MIN(network->entropy / settings->log_vocab, 1)), settings->cache_power);
        mixer->cache_weight = settings->cache_alpha * doubt / (mixer->cache_seen + settings->cache_tau);
    }
}

// Turns the network's probability of a token into the mixer's, and notes each option's part in it.
static double probability_of(Mixer *mixer, int token, double probability) {
    if (mixer->settings->use_gate) {
        const Usage *usage = &mixer->usage[token];
        float *likelihood = mixer->gate.next->likelihood;
        int option = CANDIDATES;
        EACH_CANDIDATE option = mixer->candidates[c] == token ? c : option;
        EACH(i, OPTIONS) likelihood[i] = i == option ? probability : 0;
        probability *= mixer->pass.boosts[option];
        EACH(i, POOLS) if (usage->pooled[i] && (i == STREAM_POOL || usage->document == mixer->document)) {
            option = CANDIDATES + 1 + i;
            likelihood[option] = mixer->gate.next->prior[option] * usage->pooled[i] / mixer->pool_totals[i];
            probability += (double)likelihood[option] * mixer->pass.boosts[option];
        }
        probability /= mixer->pass.normaliser;
    }
    if (!mixer->cache_seen) return probability;
    double followed = count_of(&mixer->bigrams, mixer->previous << 8, token)->count;
    return probability + mixer->cache_weight * (followed - mixer->cache_seen * probability);
}

void mixer_distribution(Mixer *mixer, double *probs, int vocab) {
    EACH(token, vocab) probs[token] = probability_of(mixer, token, probs[token]);
}

static void remember(Mixer *mixer, int token) {
    const Settings *settings = mixer->settings;
    if (token == settings->bos || !mixer->document) {
        mixer->bigrams.epoch = ++mixer->document, mixer->bigrams.used = 0;
        mixer->document_start = mixer->position;
        mixer->pool_totals[WORD_REST_POOL] = mixer->pool_totals[WORD_START_POOL] = 0;
        EACH(order, MAX_ORDER + 1) mixer->ppm.hashes[order] = extend(order, (uint64_t)mixer->document << 8);
    }
    Usage *usage = &mixer->usage[token];
    if (usage->document != mixer->document)
        usage->in_document = usage->pooled[WORD_REST_POOL] = usage->pooled[WORD_START_POOL] = 0;
    usage->count++, usage->in_document++, usage->document = mixer->document, usage->seen_at = mixer->position;
    for (int64_t at = settings->starts[token]; at < settings->starts[token + 1]; at++)
        ppm_update(&mixer->ppm, settings->order, settings->bytes[at]);
    mixer->previous = token;
}

double mixer_update(Mixer *mixer, int token, float log_prob) {
    const Settings *settings = mixer->settings;
    double nats = -log(probability_of(mixer, token, exp(MAX(log_prob, -700.0))));  // the score is now fixed
    if (settings->cache_alpha) count_symbol(&mixer->bigrams, mixer->previous << 8, token);
    mixer->position++;
    remember(mixer, token);
    if (!settings->use_gate) return nats;
    EACH(i, TALLIES) EACH_CANDIDATE {
        Tally *tally = mixer->touched[i][c];
        float expected = mixer->gate.next->prior[c], keep = 1 - expected * (i < STREAM_TALLIES ? 0.01f : 0.03f);
        tally->observed = tally->observed * keep + (mixer->candidates[c] == token);
        tally->expected = tally->expected * keep + expected;
    }
    const float loss = MIN(-log_prob, 16);
    const float news[] = {(loss - mixer->entropy) / 6, MAX(-1, MIN((-log_prob - nats) / 3, 1))};
    EACH(kind, 2) EACH(i, TRENDS)  // each pace is a quarter of the last, and its average is scaled back to unit size
        mixer->trends[kind][i] += (news[kind] * (1 << i) - mixer->trends[kind][i]) / (1 << 2 * i);
    double *pooled = mixer->usage[token].pooled, *totals = mixer->pool_totals, weight = pow(MAX(loss - 2, 0), 2);
    pooled[STREAM_POOL] += weight, totals[STREAM_POOL] += weight;
    int pool = settings->bytes[settings->starts[token]] == ' ' ? WORD_START_POOL : WORD_REST_POOL;
    weight *= mixer->position - mixer->document_start + 200.0;  // later tokens count for more
    pooled[pool] += weight, totals[pool] += weight;
    gate_learn(&mixer->gate);
    return nats;
}

void mixer_propose(Mixer *mixer, const int32_t *targets, int count, Bucket (*buckets)[CONTEXTS],
                   int32_t (*proposals)[PROPOSALS]) {
    EACH(i, count) mixer_suggest(mixer, buckets[i], proposals[i]), mixer_observe(mixer, targets[i]);
}

void mixer_score(Mixer *mixer, const int32_t *targets, int count, Bucket (*buckets)[CONTEXTS], const Evidence *rows,
                 double *nats) {
    EACH(i, count) {
        mixer_predict(mixer, &rows[i], buckets[i]);
        nats[i] = mixer_update(mixer, targets[i], rows[i].target_log_prob);
    }
}

const int mixer_bytes = sizeof(Mixer);

// `mixer` is mixer_bytes + memory_bytes of zeros, on a page's edge. The caller keeps it and `settings` alive.
void mixer_start(Mixer *mixer, const Settings *settings) {
    Gate *gate = &mixer->gate;
    char *memory = (char *)(mixer + 1);
    uint64_t unit = settings->memory_bytes / 16, pair_bytes = 2 * sizeof(Bucket);
    mixer->settings = settings;
    mixer->tallies = (Tally *)memory;
    while (mixer->tally_mask < unit / sizeof(Tally) / 2 - 1) mixer->tally_mask += mixer->tally_mask + 1;
    mixer->bigrams = (Counts){(Count *)(memory + unit), unit / sizeof(Count), 0, 0};
    gate->examples = gate->next = (Example *)(memory + 2 * unit);
    gate->capacity = MIN(3 * unit / sizeof(Example), EXAMPLES);
    mixer->proposer = (Proposer){
        .tables = {(Bucket *)(memory + 5 * unit), (Bucket *)(memory + 6 * unit)},
        .pairs = {MIN(unit / pair_bytes, DOCUMENT_PAIRS), MIN(10 * unit / pair_bytes, UINT32_MAX)},
    };
    // The readouts start at zero, so the first prediction is the network's.
    EACH(i, FEATURES + SHARED) EACH(j, HIDDEN)
        ((Row *)&gate->live)[i][j] = (gate->random = extend(gate->random, 0)) % 2001 / 1e4f - 0.1f;
    remember(mixer, settings->first_token);
    proposer_advance(&mixer->proposer, settings, settings->first_token);
}
