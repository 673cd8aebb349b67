// Decodes a compressed file with no Python, and encodes it again. It follows the predictor's and the range coder's C.
// It reads an image from elz_standalone.py, and prints every distribution and then the tokens.
#include <stdio.h>
#include <stdlib.h>

void run_program(const void *program, int64_t length, int64_t first, int64_t count);

typedef struct {
    int64_t instructions, slots, slot_bytes, vocab, count, first_token, span, stride, code_bytes;
    const void *program;
    int64_t *tape;  // of the span's tokens
    const char *logits;
    uint8_t *code;
    const Settings *settings;  // none, if the run does not mix
} Job;

static void *zeros(size_t size) { return memset(aligned_alloc(4096, (size + 4095) / 4096 * 4096), 0, size); }

// An image is its size, a count, as many places of pointers within it, and then its memory, which opens with the Job.
static const Job *read_job(void) {
    int64_t sizes[2];
    if (fread(sizes, sizeof sizes, 1, stdin) != 1) exit(2);
    int64_t *places = zeros(sizes[1] * sizeof *places);
    char *memory = zeros(sizes[0]);
    if (fread(places, sizeof *places, sizes[1], stdin) != sizes[1] || fread(memory, sizes[0], 1, stdin) != 1) exit(2);
    EACH(i, sizes[1]) *(int64_t *)(memory + places[i]) += (int64_t)memory;
    return (Job *)memory;
}

static Predictor *new_predictor(const Job *job) {
    Mixer *mixer = job->settings ? zeros(mixer_bytes + job->settings->memory_bytes) : NULL;
    if (mixer) mixer_start(mixer, job->settings);
    Predictor *predictor = zeros(sizeof(Predictor));
    predictor_start(predictor, mixer, job->vocab);
    return predictor;
}

static void code_token(const Job *job, Predictor *predictor, RangeCoder *coder, int slot, int64_t *token, int encodes) {
    if (!predictor_predict(predictor, (const float *)(job->logits + slot * job->slot_bytes))) exit(3);
    if (encodes) {
        encode_token(coder, predictor->probs, job->vocab, *token);
    } else {
        fwrite(predictor->probs, sizeof(double), job->vocab, stdout);
        *token = decode_token(coder, predictor->probs, job->vocab);
        if (*token < 0) exit(4);
    }
    predictor_update(predictor, *token);
}

static void code_text(const Job *job, RangeCoder *coder, int64_t *tokens, int encodes) {
    Predictor *predictor = new_predictor(job);
    int64_t done = 0;
    for (int64_t start = 0; done < job->count; start += job->stride) {
        const int64_t stop = MIN(start + job->span, job->count);
        for (int64_t at = start, fed; at < stop; at += fed) {
            fed = encodes ? MIN(job->slots, stop - at) : 1;
            memcpy(job->tape + at - start, tokens + at, fed * sizeof *tokens);
            run_program(job->program, job->instructions, at - start, fed);
            EACH(slot, fed) if (at + slot == done) code_token(job, predictor, coder, slot, &tokens[++done], encodes);
        }
    }
}

int main(void) {
    const Job *job = read_job();
    int64_t *tokens = zeros((job->count + 1) * sizeof *tokens);
    tokens[0] = job->first_token;
    RangeCoder coder;
    decoder_start(&coder, job->code, job->code_bytes);
    code_text(job, &coder, tokens, 0);
    fwrite(tokens + 1, sizeof *tokens, job->count, stdout);

    encoder_start(&coder, zeros(5 * job->count + 1), 5 * job->count + 1);
    code_text(job, &coder, tokens, 1);
    return encoder_finish(&coder) == job->code_bytes && !memcmp(coder.code, job->code, job->code_bytes) ? 0 : 5;
}
