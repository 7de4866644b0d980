
// ---- Generating. generate.c shows a conversation.
//
//     ${name}_describe_generation   Its vocabulary, its stop tokens, and its own way to sample
//     ${name}_generate              Continues a prompt
//     ${name}_prepare_session       The memory of a session, if you supply that
//     ${name}_close_session
//
// Any number of threads may generate on one open model, each with its own session.
#ifndef INTARSIA_GENERATION
#define INTARSIA_GENERATION 1

// As in transformers. A zero turns a setting off, so all zeros take the likeliest token.
typedef struct {
    double temperature, top_p, min_p, repetition_penalty;
    uint64_t seed;  // Each draw advances it.
    int top_k;
} intarsia_sampling;

typedef struct {
    int vocabulary;
    int most_tokens;  // That the model reads of a prompt and its answer, or 0 for no limit.
    int stop_count, start_count;
    const int32_t *stops;         // The tokens that end an answer.
    const int32_t *start;         // With an encoder, the usual prompt.
    const intarsia_port *source;  // What the encoder reads, or null if there is none.
    intarsia_sampling sampling;   // The model's own settings, for you to copy.
} intarsia_generation;

// The cache of one sequence. It is yours to place anywhere, but not to copy.
typedef struct {
    void *memory;  // With this, `generate` allocates nothing. Without, the session grows with its text until it closes.
    size_t memory_bytes;
    int64_t internal[16];
} intarsia_session;

// Gets each new token, and a stop token too. Any result but 0 ends the answer.
typedef int intarsia_on_token(void *context, int32_t token);

typedef enum {
    INTARSIA_AT_STOP_TOKEN = 1,
    INTARSIA_AT_MOST_NEW_TOKENS,
    INTARSIA_AT_MODELS_LIMIT,
    INTARSIA_AT_CALLBACK,
    INTARSIA_WIDEST_ENDING = INT32_MAX,
} intarsia_ending;

typedef struct {
    intarsia_sampling sampling;
    const int32_t *prompt;          // All of the text so far. What the session has read of it is not read again.
    const int32_t *stops;           // If null, the model's. For none, give any other pointer and a count of 0.
    const intarsia_tensor *source;  // For a model with an encoder. If null, the session's last one.
    int32_t *new_tokens;            // Null, or room for `most_new_tokens`.
    intarsia_on_token *on_token;    // May be null.
    void *context;                  // For `on_token`.
    int prompt_count, stop_count;
    int most_new_tokens;  // Or 0 for no limit.

    // The results. The counts hold after a failure too.
    int new_count;
    int reused_count;  // The prompt's tokens that the session had read already.
    intarsia_ending ending;
    char message[INTARSIA_MESSAGE_BYTES];
} intarsia_request;

#endif

INTARSIA_PUBLIC const intarsia_generation *${name}_describe_generation(void);

// The session may be null, and then nothing is kept. If NaN reaches the logits, the status is INTARSIA_BAD_VALUE.
INTARSIA_PUBLIC intarsia_status ${name}_generate(intarsia_model *model, intarsia_session *session, intarsia_request *request);

// Gives the memory for this request, and for any with no more tokens in all and no longer a source. It reads only
// `prompt_count`, `most_new_tokens`, and the source's type and shape. The result depends on the model's threads.
INTARSIA_PUBLIC intarsia_status ${name}_prepare_session(intarsia_model *model, intarsia_request *request, size_t *memory_bytes);

// Forgets the text, and frees what was allocated. The session may then start again, even after its model has closed.
INTARSIA_PUBLIC void ${name}_close_session(intarsia_session *session);
