// A formula as a kernel of its own.

void map(const MapStep *s, Team *team) {
    if (!s->columns) return;
    i64 share = rows_per_task(team, s->rows, s->columns), row_tasks = ceil_div(s->rows, share);
    i64 width = row_tasks >= team->threads ? s->columns : ceil_div(rows_per_task(team, s->columns, 1), 64) * 64;
    i64 column_tasks = ceil_div(s->columns, width);
    EACH_TASK(task, row_tasks * column_tasks) {
        i64 row = task / column_tasks * share, column = task % column_tasks * width;
        apply(&s->formula, row, least(s->rows, row + share), column, least(s->columns, column + width), team);
    }
}
