// The steps of a recurrent layer. What its inputs add to the gates has been computed for all steps at once.
//
// A chain is one direction of some rows of the batch. With fewer chains than threads, several threads share the
// units of each step, and so each keeps its own part of the weights in its own cache.
#include "elementwise.h"

#define CHAIN_ROWS (8 * ROWS)
#define STAGED_WORDS (4 * MAX_STATE_SIZE)
// A share of a step has at least this many multiply-adds, or meeting the other threads would take longer.
#define LEAST_SHARE 32768
#define MOST_SHARES 16

typedef struct { i64 way, first, rows; } Chain;

INLINE i64 gates_of(i64 cell) { return cell == LSTM ? 4 : cell == GRU ? 3 : 1; }

// `given` has a run of `width` for each gate, and `mixed` a tile. `kept` is an LSTM's memory, or else the last state.
static void update_units(i64 cell, const float *given, i64 width, const float *mixed, const float *kept, float *memory, float *shown, i64 count) {
#define MIXED(gate) mixed[(gate) * CHAIN_ROWS * PANEL + i]
#define GATE(gate) (given[(gate) * width + i] + MIXED(gate))
    if (cell == LSTM) {
        INDEPENDENT for (i64 i = 0; i < count; i++) {
            memory[i] = sigmoid(GATE(1)) * kept[i] + sigmoid(GATE(0)) * hyperbolic_tangent(GATE(2));
        }
        INDEPENDENT for (i64 i = 0; i < count; i++) shown[i] = sigmoid(GATE(3)) * hyperbolic_tangent(memory[i]);
    } else if (cell == GRU) {
        INDEPENDENT for (i64 i = 0; i < count; i++) shown[i] = hyperbolic_tangent(given[2 * width + i] + sigmoid(GATE(0)) * MIXED(2));
        INDEPENDENT for (i64 i = 0; i < count; i++) shown[i] += sigmoid(GATE(1)) * (kept[i] - shown[i]);
    } else if (cell == RNN_TANH) {
        INDEPENDENT for (i64 i = 0; i < count; i++) shown[i] = hyperbolic_tangent(GATE(0));
    } else {
        INDEPENDENT for (i64 i = 0; i < count; i++) shown[i] = GATE(0) < 0 ? 0 : GATE(0);
    }
#undef GATE
#undef MIXED
}

static Linear staged_product(const StateProduct *p, const float *x, i64 x_row, i64 rows, int32_t *words, Scale *scales, Team *team) {
    Linear product = {.input = {p->blocking, rows, x, x_row, 0, p->envelope, words, scales}, rows, 1, 0, p->columns, p->weights, p->bias};
    for (i64 row = 0; row < rows; row++) {
        Extent extent = {0};
        for (i64 block = 0; block < p->blocking.blocks; block++)
            extent = joined(extent, stage_block(&product.input, x + row * x_row + block * p->blocking.block_size, 0, block, row, team));
        check_row(&product.input, extent, 0, row, team);
    }
    return product;
}

// One share of a round. A step is one round, or two with a projection.
static void advance(const Recurrent *s, Chain chain, i64 round, i64 share, i64 shares, Team *team) {
    _Alignas(64) int32_t words[STAGED_WORDS];
    _Alignas(64) float mixed[4][CHAIN_ROWS * PANEL];
    Scale scales[STAGED_WORDS / 16];
    const Direction *d = s->directions + chain.way;
    const i64 width = d->gates.columns, state_size = d->gates.blocking.depth, projects = d->projection.columns > 0;
    const i64 step = round >> projects, at = chain.way ? s->steps - 1 - step : step;
    float *out = d->out + at * s->out_step + chain.first * s->out_row;
    float *shown = projects ? d->shown + chain.first * width : out;
    if (projects && round % 2) {
        Linear product = staged_product(&d->projection, shown, width, chain.rows, words, scales, team);
        product.out = out, product.out_row = s->out_row;
        for (i64 panels = ceil_div(state_size, PANEL), panel = panels * share / shares; panel < panels * (share + 1) / shares; panel++)
            multiply_panel(&product, 0, chain.rows, panel, team);
        return;
    }
    const float *last = step ? out + (chain.way ? s->out_step : -s->out_step) : d->first_state + chain.first * state_size;
    const i64 last_row = step ? s->out_row : state_size, panels = ceil_div(width, PANEL);
    const i64 first_panel = panels * share / shares, end_panel = panels * (share + 1) / shares;
    Linear stack = staged_product(&d->gates, last, last_row, chain.rows, words, scales, team);
    for (i64 turn = first_panel; turn < end_panel; turn++) {
        // Every other step goes backwards, and so starts with the weights that the cache still has.
        i64 panel = step % 2 ? first_panel + end_panel - 1 - turn : turn, unit = panel * PANEL;
        for (i64 gate = 0; gate < gates_of(s->cell); gate++) {
            Linear product = one_of_stack(&stack, gate);
            product.out = mixed[gate] - unit, product.out_row = PANEL;
            multiply_panel(&product, 0, chain.rows, panel, team);
        }
        for (i64 row = 0; row < chain.rows; row++) {
            i64 place = (chain.first + row) * width + unit;
            const float *given = d->given + at * s->given_step + (chain.first + row) * s->given_row + unit;
            const float *kept = s->cell != LSTM ? last + row * last_row + unit : (step ? d->memory : d->first_memory) + place;
            float *to = shown + row * (projects ? width : s->out_row) + unit;
            update_units(s->cell, given, width, mixed[0] + row * PANEL, kept, d->memory + place, to, least(PANEL, width - unit));
        }
    }
}

#ifdef NO_SYSTEM
#define share_chain(...) __builtin_unreachable()
#else
#include "clock.h"

// A thread takes its own share of a round, and then any that nobody has taken. So it waits only for running work.
static void share_chain(const Recurrent *s, Chain chain, i64 rounds, Queue *queues, i64 shares, Team *team) {
    for (i64 round = 0; round < rounds; round++) {
        for (i64 turn = 0; turn < shares; turn++) {
            i64 share = (team->thread + turn) % shares;
            long long untaken = round;
            if (atomic_load(&queues[share].taken) != round || !atomic_compare_exchange_strong(&queues[share].taken, &untaken, round + 1)) continue;
            advance(s, chain, round, share, shares, team);
            atomic_store_explicit(&queues[share].finished, round + 1, memory_order_release);
        }
        for (i64 share = 0; share < shares; share++)
            for (i64 spins = 0; atomic_load_explicit(&queues[share].finished, memory_order_acquire) <= round; spins++)
                if (spins > 20000) yield_core();
    }
}
#endif

INLINE i64 words_of_row(const Blocking *b) { return b->blocks * input_words(b->format, b->block_size); }

void recurrent(const Recurrent *s, Team *team) {
    const Direction *d = s->directions;
    if (s->batch <= 0) return;
    // Chains are cut between whole tiles, so that the answers don't depend on the threads.
    i64 row_words = most(words_of_row(&d->gates.blocking), words_of_row(&d->projection.blocking));
    i64 room = least(STAGED_WORDS / row_words - 1, CHAIN_ROWS), tile = least(ROWS, room), tiles = ceil_div(s->batch, tile);
    i64 each_way = ceil_div(team->threads, s->ways), parts = ceil_div(tiles, room / tile);
    parts = most(parts, least(ceil_div(parts, each_way) * each_way, tiles / 2));
    i64 chains = s->ways * parts, rounds = s->steps << (d->projection.columns > 0);
    i64 work = gates_of(s->cell) * d->gates.columns * d->gates.blocking.depth * ceil_div(s->batch, 2 * parts);
    i64 shares = least(least(team->threads / chains, MOST_SHARES), least(work / LEAST_SHARE, ceil_div(d->gates.columns, PANEL)));
    for (i64 turn = 0; turn < chains; turn++) {
        i64 number = shares > 1 ? (team->thread / shares + turn) % chains : next_task(team, chains), part = number % parts;
        if (number < 0) return;
        i64 first = tiles * part / parts * tile;
        Chain chain = {number / parts, first, least(s->batch, tiles * (part + 1) / parts * tile) - first};
        if (shares > 1) share_chain(s, chain, rounds, team->queues + number * shares, shares, team);
        else for (i64 round = 0; round < rounds; round++) advance(s, chain, round, 0, 1, team);
    }
}
