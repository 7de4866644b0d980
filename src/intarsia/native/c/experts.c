// Products with one of a stack of matrices, as in a mixture of experts. An expert with no rows is never read.

// The layer with this one of its stacked matrices, and with no epilogue.
static Linear one_of_stack(const Linear *stack, i64 which) {
    const Blocking *b = &stack->input.blocking;
    i64 panels = ceil_div(stack->columns, PANEL);
    Linear one = *stack;
    one.weights.panels += which * panels * b->blocks * block_words(stack->weights.format, b->block_size);
    if (one.weights.original) one.weights.original += which * stack->weights.tap;
    one.bias += which * panels * PANEL;
    one.epilogue.map = 0;
    return one;
}

// Up to TASK_ROWS of one expert's rows. Those past the last end have the number of experts as theirs.
typedef struct { i64 number, expert, first, rows; } Portion;

// With a `number` past the last, the result has the count of portions as its own.
static Portion find_portion(const Experts *s, i64 number, Team *team) {
    i64 passed = 0, first = 0, all = s->linear.rows;
    for (i64 expert = 0; expert <= s->experts; expert++) {
        i64 end = expert < s->experts ? s->ends[expert] : all;
        if (end < first || end > all) team->findings->bad_index = 1, end = first;
        i64 parts = ceil_div(end - first, TASK_ROWS), part = number - passed, tiles = ceil_div(end - first, ROWS);
        if (part < parts) {
            i64 start = first + tiles * part / parts * ROWS;
            return (Portion){number, expert, start, least(end, first + tiles * (part + 1) / parts * ROWS) - start};
        }
        passed += parts, first = end;
    }
    return (Portion){passed};
}

void experts(const Experts *s, Team *team) {
    const Linear *all = &s->linear;
    const i64 panels = ceil_div(all->columns, PANEL), portions = find_portion(s, INT64_MAX, team).number;
    Portion p = {-1};
    EACH_TASK(task, portions * panels) {
        i64 column = task % panels * PANEL, columns = least(PANEL, all->columns - column);
        if (p.number != task / panels) p = find_portion(s, task / panels, team);
        if (p.expert < s->experts) {
            Linear one = one_of_stack(all, p.expert);
            one.rows = p.rows;
            multiply_panel(&one, p.first, p.rows, task % panels, team);
        } else {
            for (i64 row = p.first; row < p.first + p.rows; row++) memset(all->out + row * all->out_row + column, 0, 4 * columns);
        }
        apply(&all->epilogue, p.first, p.first + p.rows, column, column + columns, team);
    }
}
