/* Plain OpenMP loops for hardware.py. Each prints its rate. Build with -DREAL=float or double. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef REAL real;

static void stream(long n, int triad, int rounds) {
    real *a = malloc(n * sizeof(real)), *b = malloc(n * sizeof(real)), *c = malloc(n * sizeof(real));
#pragma omp parallel for
    for (long i = 0; i < n; i++) a[i] = 0, b[i] = i, c[i] = n - i;
    double start = 0;
    for (int round = -1; round < rounds; round++) {
        if (round == 0) start = omp_get_wtime();
        if (triad) {
#pragma omp parallel for
            for (long i = 0; i < n; i++) a[i] = b[i] + 3 * c[i];
        } else {
#pragma omp parallel for
            for (long i = 0; i < n; i++) a[i] = b[i];
        }
    }
    double seconds = omp_get_wtime() - start;
    printf("%f %g\n", (2. + triad) * n * sizeof(real) * rounds / seconds / 1e9, (double)a[n / 2]);
}

static void stencil(long n, int sweeps, int passes) {
    long w = n + 2;
    real *old = calloc(w * w, sizeof(real)), *new = calloc(w * w, sizeof(real));
    double seconds = 0;
    for (int pass = -1; pass < passes; pass++) {
#pragma omp parallel for
        for (long i = 0; i < n; i++)
            for (long j = 0; j < n; j++) old[(i + 1) * w + j + 1] = i * j;
        double start = omp_get_wtime();
        for (int sweep = 0; sweep < sweeps; sweep++) {
#pragma omp parallel for
            for (long i = 1; i <= n; i++) {
                const real *restrict up = old + (i - 1) * w, *restrict at = up + w;
                const real *restrict down = at + w;
                real *restrict out = new + i * w;
                for (long j = 1; j <= n; j++)
                    out[j] = (real)0.25 * at[j] +
                             (real)0.15 * (up[j] + down[j] + at[j - 1] + at[j + 1]) +
                             (real)0.05 * (up[j - 1] + up[j + 1] + down[j - 1] + down[j + 1]);
            }
            real *swap = old;
            old = new, new = swap;
        }
        if (pass >= 0) seconds += omp_get_wtime() - start;
    }
    printf("%f %g\n", 11. * n * n * sweeps * passes / seconds / 1e9, (double)old[w * (n / 2) + n / 2]);
}

/* copy|triad ELEMENTS ROUNDS, or stencil SIDE SWEEPS PASSES */
int main(int count, char **words) {
    if (count == 5) stencil(atol(words[2]), atoi(words[3]), atoi(words[4]));
    else stream(atol(words[2]), !strcmp(words[1], "triad"), atoi(words[3]));
}
