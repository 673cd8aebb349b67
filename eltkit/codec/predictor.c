// From the network's logits to the next token's distribution: the twin of the script's `log_softmax`,
// `network_evidence`, `Mixer.predict` and `Mixer.update`, with the same bits everywhere. It follows MIXER_SOURCE.

typedef struct {
    double probs[MAX_VOCAB];  // the result, which Python reads
    Evidence evidence;        // and this, in tests
    double terms[MAX_VOCAB];
    float log_probs[MAX_VOCAB], merits[MAX_VOCAB];
    Mixer *mixer;  // none, if the run does not mix
    int vocab, padded;  // whole lanes, which are enough to choose the candidates from
} Predictor;
const int predictor_bytes = sizeof(Predictor), evidence_offset = __builtin_offsetof(Predictor, evidence);

// `predictor` is zeros. `mixer` is started already.
void predictor_start(Predictor *predictor, Mixer *mixer, int vocab) {
    predictor->mixer = mixer;
    predictor->vocab = vocab;
    predictor->padded = (vocab + LANES - 1) / LANES * LANES;
}

// A sum over the vocabulary has LANES parts, which are then added in order.
static double sum_in_lanes(const double *terms, int padded) {
    double lanes[LANES] = {0}, total = 0;
    for (int at = 0; at < padded; at += LANES) EACH_LANE lanes[lane] += terms[at + lane];
    EACH(lane, LANES) total += lanes[lane];
    return total;
}

static double normalise(Predictor *predictor) {
    const double total = sum_in_lanes(predictor->probs, predictor->padded), scale = 1 / total;
    EACH(token, predictor->vocab) predictor->probs[token] *= scale;
    return total;
}

// Returns 0 if the logits give no distribution.
static int softmax(Predictor *restrict predictor, const float *restrict logits) {
    const int vocab = predictor->vocab;
    float top = -INFINITY;
    int has_nan = 0;
    EACH(token, vocab) has_nan |= logits[token] != logits[token];
    EACH(token, vocab) if (__builtin_expect(logits[token] > top, 0)) top = logits[token];
    if (has_nan || isinf(top)) return 0;
    EACH(token, vocab) predictor->probs[token] = precise_exp(logits[token] - top);
    const double log_total = precise_log(normalise(predictor));
    EACH(token, vocab) predictor->log_probs[token] = (logits[token] - top) - log_total;
    return 1;
}

// The tokens of the greatest merit, best first. Of equals, the lower token is the better.
static void choose_candidates(const float *merits, int padded, int *chosen) {
    float best[CANDIDATES];
    EACH(token, padded) {
        if (token >= CANDIDATES && merits[token] <= best[CANDIDATES - 1]) continue;
        int place = MIN(token, CANDIDATES - 1);
        for (; place && merits[token] > best[place - 1]; place--) {
            best[place] = best[place - 1];
            chosen[place] = chosen[place - 1];
        }
        best[place] = merits[token];
        chosen[place] = token;
    }
}

// The script's `echo_words`.
static void pack_echoes(const float *log_probs, const int32_t *echoes, float *words) {
    int32_t packed[ECHO_WORDS] = {0};
    EACH(place, LEVELS_A_WORD) EACH(word, ECHO_WORDS) {
        float level = log_probs[echoes[place * ECHO_WORDS + word]] * (float)(-2 / LN_2);
        packed[word] += (int)(MAX(0, MIN(level, (1 << LEVEL_BITS) - 1)) + 0.5f) << LEVEL_BITS * place;
    }
    EACH(word, ECHO_WORDS) words[word] = packed[word];
}

// The script's `network_evidence`, but for the target's column.
static void gather_evidence(Predictor *predictor, const int32_t *proposals) {
    const int vocab = predictor->vocab, padded = predictor->padded;
    const double *probs = predictor->probs;
    float *merits = predictor->merits;
    Evidence *evidence = &predictor->evidence;
    EACH(token, padded) merits[token] = token < vocab ? MAX(predictor->log_probs[token], -1e4f) : -1e4f;
    EACH(token, padded) predictor->terms[token] = probs[token] * merits[token];
    evidence->entropy = -sum_in_lanes(predictor->terms, padded);

    pack_echoes(predictor->log_probs, proposals + VOTES, evidence->echo_words);
    EACH(i, VOTES) {
        int token = proposals[i] & (MAX_VOCAB - 1);
        float bonus = (proposals[i] >> TOKEN_BITS) / 32.f - 16;
        float blend = 0.6f * MAX(predictor->log_probs[token], -1e4f) + bonus;
        merits[token] = MAX(merits[token], blend);
    }
    int chosen[CANDIDATES];
    choose_candidates(merits, padded, chosen);
    memcpy(predictor->terms, probs, padded * sizeof *probs);
    EACH(c, CANDIDATES) {
        evidence->tokens[c] = chosen[c];
        evidence->probs[c] = probs[chosen[c]];
        predictor->terms[chosen[c]] = 0;
    }
    evidence->tail = sum_in_lanes(predictor->terms, padded);
}

// Fills `probs`. Returns 0 if the logits give no distribution.
int predictor_predict(Predictor *predictor, const float *logits) {
    if (!softmax(predictor, logits)) return 0;
    if (!predictor->mixer) return 1;
    Bucket buckets[CONTEXTS];
    int32_t proposals[VOTES + ECHOES];
    mixer_suggest(predictor->mixer, buckets, proposals);
    gather_evidence(predictor, proposals);
    mixer_predict(predictor->mixer, &predictor->evidence, buckets);
    mixer_distribution(predictor->mixer, predictor->probs, predictor->vocab);
    normalise(predictor);
    return 1;
}

void predictor_update(Predictor *predictor, int token) {
    if (!predictor->mixer) return;
    mixer_update(predictor->mixer, token, predictor->log_probs[token]);
    if (predictor->mixer->settings->use_gate) mixer_observe(predictor->mixer, token);
}
