// A stand-in for the calls to cuBLAS, as NVIDIA documents them: matrices lie column after column.
struct Blas {
  int device;
  void *stream;
};

template <typename T>
static int gemm(Blas *handle, int transpose_a, int transpose_b, int64_t m, int64_t n, int64_t k, T alpha, const T *a,
                int64_t lda, const T *b, int64_t ldb, T beta, T *c, int64_t ldc) {
  int64_t a_rows = transpose_a ? k : m, b_rows = transpose_b ? n : k;
  if (contexts.empty() || handle->device != contexts.back() || lda < a_rows || ldb < b_rows || ldc < m) return 7;
  products++;
  return enqueue(handle->stream, {[=] {
    auto fits = [](const T *x, int64_t rows, int64_t columns, int64_t stride) {
      return checked((uint64_t)x, sizeof(T) * (stride * (columns - 1) + rows));
    };
    if (c == a || c == b) report("a product written over its operand");
    if (!fits(a, a_rows, m * k / a_rows, lda) || !fits(b, b_rows, n * k / b_rows, ldb) || !fits(c, m, n, ldc)) return;
    for (int64_t i = 0; i < m; i++)
      for (int64_t j = 0; j < n; j++) {
        T sum = 0;
        for (int64_t l = 0; l < k; l++)
          sum += a[transpose_a ? l + i * lda : i + l * lda] * b[transpose_b ? j + l * ldb : l + j * ldb];
        c[i + j * ldc] = alpha * sum + (beta ? beta * c[i + j * ldc] : 0);
      }
  }});
}

#define GEMM(name, T)                                                                                               \
  int name(Blas *handle, int ta, int tb, int64_t m, int64_t n, int64_t k, const T *alpha, const T *a, int64_t lda, \
           const T *b, int64_t ldb, const T *beta, T *c, int64_t ldc) {                                             \
    return gemm(handle, ta, tb, m, n, k, *alpha, a, lda, b, ldb, *beta, c, ldc);                                    \
  }

extern "C" {
int cublasCreate_v2(Blas **handle) { return contexts.empty() ? 1 : (*handle = new Blas{contexts.back()}, 0); }
int cublasSetStream_v2(Blas *handle, void *stream) { return handle->stream = stream, 0; }
GEMM(cublasSgemm_v2_64, float)
GEMM(cublasDgemm_v2_64, double)
}
