// A range coder in 64-bit integers. The code is a fraction in base 256, and zeros follow its end.
// A token with probability p has the weight 1 + floor(p 2^36), and gets its share of the sum of all weights.
#include <stdint.h>

static const uint64_t LEAST_RANGE = 1ull << 56;

typedef struct {
    uint8_t *code;
    int64_t size, at;
    uint64_t range;
    uint64_t point;  // the encoder's is where the range starts; the decoder's is how far into it the code lies
} RangeCoder;

static inline uint64_t weight(double p) { return 1 + (int64_t)((p > 0 ? p < 1 ? p : 1 : 0) * 0x1p36); }

static uint64_t total_weight(const double *probs, int64_t count) {
    uint64_t total = 0;
    for (int64_t i = 0; i < count; i++) total += weight(probs[i]);
    return total;
}

static void move_point(RangeCoder *coder, uint64_t distance) {
    coder->point += distance;
    int carry = coder->point < distance;
    for (int64_t at = coder->at - 1; carry; at--) carry = !++coder->code[at];
}

static void write_byte(RangeCoder *coder) {
    coder->code[coder->at++] = coder->point >> 56;
    coder->point <<= 8;
}

static void read_byte(RangeCoder *coder) {
    coder->point = coder->point << 8 | (coder->at < coder->size ? coder->code[coder->at] : 0);
    coder->at++;
}

// `code` has room for five bytes a token, and one more.
void encoder_start(RangeCoder *coder, uint8_t *code, int64_t size) {
    *coder = (RangeCoder){.code = code, .size = size, .range = UINT64_MAX};
}

void encode_token(RangeCoder *coder, const double *probs, int64_t vocab, int64_t token) {
    const uint64_t unit = coder->range / total_weight(probs, vocab);
    move_point(coder, unit * total_weight(probs, token));
    for (coder->range = unit * weight(probs[token]); coder->range < LEAST_RANGE; coder->range <<= 8) write_byte(coder);
}

// One more byte names a point in the range. Returns the length of the code.
int64_t encoder_finish(RangeCoder *coder) {
    move_point(coder, LEAST_RANGE - 1);
    write_byte(coder);
    return coder->at;
}

void decoder_start(RangeCoder *coder, uint8_t *code, int64_t size) {
    encoder_start(coder, code, size);
    while (coder->at < 8) read_byte(coder);
}

// Returns -1 if no encoder wrote this code, or if the code is used up.
int64_t decode_token(RangeCoder *coder, const double *probs, int64_t vocab) {
    const uint64_t unit = coder->range / total_weight(probs, vocab);
    const uint64_t target = coder->point / unit;
    uint64_t below = 0;
    int64_t token = 0;
    while (token < vocab && below + weight(probs[token]) <= target) below += weight(probs[token++]);
    if (token == vocab) return -1;
    coder->point -= unit * below;
    for (coder->range = unit * weight(probs[token]); coder->range < LEAST_RANGE; coder->range <<= 8) read_byte(coder);
    return coder->at < coder->size + 8 ? token : -1;
}
