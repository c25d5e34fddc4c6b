"""Which op gets which repair. benchmarks/sweep.py finds the candidates.

Every call of a listed op passes through Python, so the ops that each step calls many times (arithmetic,
matmul, convolution, normalisation) are never listed. Nor is an op that only calls a listed one.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch.library import fallthrough_kernel

from amp_nb.compat import dispatch
from amp_nb.compat.compiler import never_compiled
from amp_nb.compat.dispatch import Args, Keys, Kwargs, Op
from amp_nb.precision.repairs import constants, dtypes, sigmoid, state

Repair = Callable[[Op, Keys, Args, Kwargs], Any]
Kernel = Callable[..., Any]
Kernels = list[tuple[Op, Kernel]]

# These apply where torch's autocast has no rule of its own for the op on the device.
REPAIRS: dict[Repair, str] = {
    dtypes.cast_to_destination: """
        index_put_ index_add_ index_copy_ index_reduce_ put_ masked_scatter_ heaviside_
        scatter_.src scatter_.reduce scatter_add_ scatter_reduce_.two
        addmm_ addmv_ addr_ addbmm_ baddbmm_
        mm.out bmm.out matmul.out addmm.out baddbmm.out index_select.out gather.out""",
    dtypes.promote: """
        index_put index_add index_copy index_reduce put masked_scatter heaviside
        scatter.src scatter.reduce scatter_add scatter_reduce.two
        dot vdot mv tensordot linalg_cross linalg_multi_dot bilinear
        isclose allclose meshgrid.indexing grid_sampler""",
    dtypes.lerp: "lerp.Scalar lerp.Tensor lerp_.Scalar lerp_.Tensor",
    dtypes.retry_in_fp32: """
        lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data
        _transformer_encoder_layer_fwd embedding_bag.padding_idx addmv rrelu
        _sparse_mm.reduce sparse_sampled_addmm
        linalg_matrix_norm linalg_matrix_norm.str_ord nuclear_norm.dim linalg_matrix_power
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa""",
    dtypes.may_lack_kernel: """
        lu_unpack complex polar view_as_complex angle stft.center igamma igammac cdist
        quantile quantile.scalar nanquantile nanquantile.scalar
        histc histogram.bin_ct histogram.bins_tensor histogramdd histogramdd.TensorList_bins
        ctc_loss.IntList ctc_loss.Tensor
        fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn
        fft_irfft fft_irfft2 fft_irfftn fft_hfft fft_hfft2 fft_hfftn fft_ihfft fft_ihfft2 fft_ihfftn""",
    dtypes.lacks_kernel: """
        pdist cholesky cholesky_inverse cholesky_solve geqrf ormqr triangular_solve logdet
        linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_det linalg_slogdet
        linalg_eig linalg_eigvals linalg_eigh linalg_eigvalsh linalg_householder_product linalg_inv_ex
        linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve
        linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor
        linalg_polar linalg_qr linalg_solve_ex linalg_solve_triangular
        linalg_svd linalg_svdvals linalg_vander special_zeta.self_scalar special_zeta.other_scalar""",
    dtypes.addr: "addr",
    dtypes.pinv: "linalg_pinv.atol_rtol_tensor",
    dtypes.sparse_product: "_sparse_mm _sparse_addmm",
    dtypes.rrelu_in_place: "rrelu_",
    dtypes.lacks_backward: "special_i1 special_i1e",
    dtypes.special_function: """
        special_erfcx special_log_ndtr special_ndtri special_zeta special_airy_ai
        special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_spherical_bessel_j0
        special_modified_bessel_i0 special_modified_bessel_i1
        special_modified_bessel_k0 special_modified_bessel_k1
        special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
        special_chebyshev_polynomial_t special_chebyshev_polynomial_u
        special_chebyshev_polynomial_v special_chebyshev_polynomial_w
        special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
        special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w
        special_hermite_polynomial_h special_hermite_polynomial_he
        special_laguerre_polynomial_l special_legendre_polynomial_p""",
    constants.fill: """
        masked_fill.Scalar masked_fill.Tensor masked_fill_.Scalar masked_fill_.Tensor
        index_fill.int_Scalar index_fill.int_Tensor index_fill_.int_Scalar index_fill_.int_Tensor
        scatter.value scatter_.value full_like new_full fill.Scalar constant_pad_nd threshold threshold_""",
    constants.fill_second: "fill_diagonal_",
    # Not clamp_min: every relu calls it.
    constants.bound: "clamp clamp_ nan_to_num nan_to_num_",
    constants.where: "where.self where.ScalarSelf where.ScalarOther",
    sigmoid.sigmoid: "sigmoid",
}
_SPECIAL = frozenset(REPAIRS[dtypes.special_function].split())


@cache
def added_kernels(device: str) -> Kernels:
    """Kernels for ops that have none on the autocast key. Outside a run they pass every call on."""
    key = dispatch.autocast_key(device)
    if key is None:
        return []
    wanted = [(Op.find(name, key), repair) for repair, names in REPAIRS.items() for name in names.split()]
    return [(op, _kernel(op, repair)) for op, repair in wanted if op and not op.has_kernel]


@cache
def replacing_kernels(device: str) -> Kernels:
    """Kernels that take the place of torch's own, and so cannot pass a call on to it.

    Outside a run, they do what torch's would, except that they refuse nothing.
    """
    key = dispatch.autocast_key(device)
    if key is None:
        return []
    kernels = []
    if loss := Op.find("binary_cross_entropy", key):
        kernels.append((loss, _kernel(loss, sigmoid.binary_cross_entropy, idle=sigmoid.binary_cross_entropy)))
    if (full := Op.find("full", dispatch.backend_key(device))) and not full.has_kernel:
        kernels.append(
            (
                full,
                _kernel(full, constants.full, idle=lambda op, keys, args, kwargs: op.generic(args, kwargs)),
            )
        )
    if device == "cpu":
        # Its autocast refuses to join bf16 tensors under fp16, and the reverse. The two ops promote by themselves.
        joins = (Op.find(name, key) for name in ("cat", "stack"))
        kernels += [(op, fallthrough_kernel) for op in joins if op is not None]
    return kernels


def _pass_on(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    return op.resume(keys, dtypes.as_tensors(args) if op.full_name in _SPECIAL else args, kwargs)


def _kernel(op: Op, repair: Repair, idle: Repair = _pass_on) -> Kernel:
    @never_compiled
    def kernel(keys: Keys, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return (repair if state.runs else idle)(op, keys, args, kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            error.__traceback__ = None  # it ends at the caller's line, as it does without amp_nb
            raise

    return kernel
