// The functions that a trainer notes, and that a Cause names. The patterns are POSIX's, since a
// second RE2 in a trainer would clash with TensorFlow's.
#include <regex.h>

#include <array>
#include <cstdlib>
#include <string>
#include <utility>

#include "service/model/op_traits.h"

namespace healthpill {
namespace {

// A function has the traits of every row whose pattern matches its whole name.
constexpr auto kFunctions = std::to_array<std::pair<const char*, OpTraits>>({
    // PyTorch's, as `__torch_function__` names them, less underscores at either end and "special_"
    // or "linalg_".
    {"size|dim|numel|stride|item|tolist|numpy|data_ptr|len|bool|hash|repr|format|set|"
     "requires_grad|is_.*|is(nan|inf|neginf|posinf|finite|close|in|real)|[gl][et]|eq|ne|any|all|"
     "arg.+|logical_.*|(foreach|fused|amp)_.*|set_grad_enabled|register_.*|retain_grad|deepcopy|"
     "reduce_ex|record_.*|share_memory",
     op::kIsIgnored},
    {"view(_as)?|reshape(_as)?|(un)?flatten|(un)?squeeze|expand(_as)?|t|transpose|permute|movedim|"
     "swap.+|contiguous|clone|detach|m?T|data|wait_tensor|wrap_tensor_autograd",
     op::kIsAlias | op::kMoves},
    {"getitem|select|narrow|index_select|gather|take.*|tri[lu]|diag.*", op::kMoves | op::kDrops},
    {"chunk|split.*|unbind|(con)?cat.*|.?stack|repeat.*|tile|roll|flip|pad|cpu|cuda|pin_memory",
     op::kMoves},
    {"setitem|copy|fill|zero|index_(put|copy|fill)|masked_scatter", op::kWrites},
    {"where|masked_(fill|select)|nan_to_num|nan(mean|sum)|getitem|setitem", op::kHides},
    {"relu6?|threshold|(hard)?(tanh|sigmoid)|clamp.*|clip|[af]?(max|min)(imum)?|topk|sign|erf|"
     "(adaptive_)?max_pool.*|(log_)?softmax|cross_entropy|nll_loss",
     op::kDrops},
    {"add|sub(tract)?|mul(tiply)?|(true_?|floor_?)?div(ide)?|pow|f?mod|remainder",
     op::kIsArithmetic},
    {"neg(ative)?|sub(tract)?|mul(tiply)?|(true_?)?div(ide)?", op::kFlipsSign},
    {"r?sqrt|log(2|10|1p|it|det)?|slogdet|xlogy|kl_div|(float_)?pow(er)?|(true_?)?div(ide)?|"
     "reciprocal|exp(2|m1)?|a(rc)?(cosh?|sin|tanh|tan2)|erfinv|angle|hypot|std(_mean)?|"
     "(vector_|matrix_)?norm|normalize|cosine_similarity|c?dist|pairwise_distance|"
     "logsumexp|logaddexp|logcumsumexp|eig(h|vals|valsh)?|svd(_lowrank)?|pca_lowrank",
     op::kIsSingular},
    {"mul(tiply)?|pow|square|(log_)?softmax|tanh|sigmoid|.+_loss|.*cross_entropy.*", op::kCarries},
    {"(binary_)?cross_entropy.*|(nll|mse|l1|smooth_l1|huber)_loss", op::kComparesWithTarget},
    {"log(2|10)?", op::kIsLog},
    {"log1p", op::kIsLog1p},
    {"xlogy|kl_div", op::kIsLogOfSecond},
    {"logdet|slogdet", op::kIsLogDeterminant},
    {"logit", op::kIsLogit},
    {"r?sqrt", op::kIsRoot},
    {"(float_)?pow(er)?", op::kIsPower},
    {"a(rc)?(cos|sin|tanh)|erfinv", op::kIsArcSine},
    {"a(rc)?cosh", op::kIsAreaCosine},
    {"reciprocal|rsqrt", op::kDividesByFirst},
    {"(true_?|floor_?)?div(ide)?|f?mod|remainder", op::kDividesBySecond},
    {"mul(tiply)?|linear|matmul|b?mm|mv|dot|einsum|outer|conv(_transpose)?[123]d", op::kMultiplies},
    {"add|sum|cumsum|mean", op::kAdds},
    {"sub(tract)?", op::kAdds | op::kSubtracts},
    {"(nan)?(mean|median)|.*_loss|(binary_)?cross_entropy.*", op::kIsMean},
    {"(std|var)(_mean)?|cov|corrcoef", op::kIsDeviation},
    {"(vector_|matrix_)?norm|c?dist|pairwise_distance|hypot|a(rc)?tan2|angle", op::kIsNorm},
    {"normalize|cosine_similarity", op::kNormalizes},
    {"(log_|gumbel_)?softmax|logsumexp|logaddexp|logcumsumexp", op::kIsSoftmax},
    {"(log_|gumbel_)?softmax|logsumexp|logaddexp|exp|.*attention.*", op::kAbsorbsNegInf},
    {"multi_head_attention_forward|scaled_dot_product_attention", op::kIsAttention},
    {".*_loss|(binary_)?cross_entropy.*|kl_div", op::kIsLoss},
    {"ctc_loss", op::kIsCtc},
    {"eig(h|vals|valsh)?|svd(_lowrank)?|pca_lowrank", op::kFindsEigenvalues},
    {"exp(2|m1)?", op::kIsExp},
    {"add(mm|bmm|cmul)?|baddbmm|bilinear|b?mm|conv(_transpose)?[123]d|c?dist|cosh|cumprod|cumsum|"
     "det|(true_?)?div(ide)?|dot|einsum|exp(2|m1)?|(float_)?pow(er)?|linear|matmul|"
     "matrix_(exp|power)|mean|(mse|l1|poisson_nll)_loss|mul(tiply)?|mv|(vector_|matrix_)?norm|"
     "outer|prod|reciprocal|sinh|square|std|sub(tract)?|sum|var|"
     "to|half|float|bfloat16|type(_as)?|copy",
     op::kOnlyOverflows},
    {"(new_)?empty(_like|_strided)?", op::kLeavesMemoryAsItIs},
    {"all_(reduce|gather|to_all).*|reduce_scatter.*|shard_dim_alltoall|broadcast|i?recv",
     op::kIsCollective},
    {"load_state_dict", op::kLoadsState},

    // TensorFlow's, beyond what op_traits.cc says of them in a graph.
    {"Placeholder|ReadVariableOp|IdentityN?|StopGradient|Reshape|ExpandDims|Squeeze|Transpose|"
     "EnsureShape",
     op::kMoves},
    {"Neg|Sub|Mul", op::kFlipsSign},
    {"Pow", op::kIsPower | op::kOnlyOverflows},
    {"Acos|Asin|Atanh", op::kIsArcSine},
    {"Acosh", op::kIsAreaCosine},
    {"Xlogy", op::kIsLogOfSecond},
    {"Mul|MatMul|BatchMatMul(V2)?|Einsum", op::kMultiplies},
    {"Add(N|V2)?|Sub|Sum|Mean", op::kAdds},
    {"Sub|SquaredDifference", op::kSubtracts},
    {"Mean", op::kIsMean | op::kOnlyOverflows},
    {"Exp|Expm1", op::kIsExp},

    // PyTorch's and Keras's losses and activations. Keras's get "_with_logits" for `from_logits`.
    {"cross_entropy|.*_with_logits", op::kTakesLogits},
    {"binary_cross_entropy|.*_crossentropy", op::kTakesProbabilities},
    {"nll_loss", op::kTakesLogProbabilities},
    {"cross_entropy|nll_loss|.*categorical_crossentropy.*", op::kPicksOneClass},
    {"relu6?|softplus|(hard_?)?sigmoid|softmax|exp(onential)?|abs", op::kIsNeverNegative},
    {"(hard_?)?sigmoid|softmax|tanh|softsign", op::kIsWithinOne},
});

using Patterns = std::array<regex_t, kFunctions.size()>;

const Patterns* CompilePatterns() {
  auto* patterns = new Patterns;
  for (size_t row = 0; row < kFunctions.size(); ++row) {
    const std::string whole = std::string("^(") + kFunctions.at(row).first + ")$";
    if (regcomp(&patterns->at(row), whole.c_str(), REG_EXTENDED | REG_NOSUB) != 0) std::abort();
  }
  return patterns;
}

}  // namespace

OpTraits TraitsOfFunction(const std::string& name) {
  static const Patterns* const kPatterns = CompilePatterns();
  OpTraits traits = 0;
  for (size_t row = 0; row < kFunctions.size(); ++row) {
    if (regexec(&kPatterns->at(row), name.c_str(), 0, nullptr, 0) == 0) {
      traits |= kFunctions.at(row).second;
    }
  }
  return traits;
}

OpTraits TraitsOfOwnOp(const std::string& name) {
  if (name == "Input") return op::kReadsData | op::kIsModelInput;
  if (name == "Result") return op::kReturnsResult;
  if (name == "compiled code") return op::kIsCompiled | op::kHidesInputs;
  if (name == "a constant" || name == "ops without a gradient") return op::kHidesInputs;
  return name.ends_with("Loss") ? op::kIsLoss : OpTraits{0};
}

OpTraits TraitsOfTensorFlowLoss(const std::string& name) {
  const bool is_cross_entropy = name.ends_with("SoftmaxCrossEntropyWithLogits");
  return is_cross_entropy ? op::kTakesLogits | op::kPicksOneClass : 0;
}

}  // namespace healthpill
