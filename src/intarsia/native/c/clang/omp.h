// zig has no OpenMP, and so no such header. PyTorch's runtime has these functions.
int omp_get_thread_num(void), omp_get_num_threads(void), omp_get_max_threads(void), omp_get_num_procs(void);
int omp_in_parallel(void), omp_get_level(void);
void omp_set_num_threads(int), omp_set_dynamic(int);
double omp_get_wtime(void), omp_get_wtick(void);
