#include "service/model/op_traits.h"

#include <re2/re2.h>

#include <initializer_list>
#include <list>
#include <utility>

namespace healthpill {
namespace {

// An op has the traits of every row whose regular expression matches its whole name.
class OpTable {
 public:
  OpTable(std::initializer_list<std::pair<const char*, OpTraits>> rows)
      : rows_(rows.begin(), rows.end()) {}

  OpTraits Of(const std::string& name) const {
    OpTraits traits = 0;
    for (const auto& [pattern, of_row] : rows_)
      traits |= RE2::FullMatch(name, pattern) ? of_row : 0;
    return traits;
  }

 private:
  std::list<std::pair<RE2, OpTraits>> rows_;
};

// Keras lists these ops in its outlines too.
OpTraits TensorFlowArithmetic(std::string name) {
  static const OpTable kTable = {
      {"_Arg|Placeholder(WithDefault)?|IteratorGetNext(Sync)?|QueueDequeue(Many)?V2",
       op::kReadsData},
      {".*Softmax.*|Exp", op::kAbsorbsNegInf},
      {"Add(N|V2)?|BatchMatMul(V2)?|BiasAdd|Cast|Conv2D|Cosh|Cumsum|Einsum|Exp|Expm1|L2Loss|MatMul|"
       "Mul|Prod|RealDiv|Reciprocal|Sinh|Square|SquaredDifference|Sub|Sum",
       op::kOnlyOverflows},
      {"Log", op::kIsLog},
      {"Log1p", op::kIsLog1p},
      {"Sqrt|Rsqrt", op::kIsRoot},
      {"Reciprocal|Inv|Rsqrt|SqrtGrad", op::kDividesByFirst},
      {"RealDiv|Div|FloorDiv|FloorMod|Xdivy", op::kDividesBySecond},
      {"(Log)?Softmax", op::kIsSoftmax},
      {"(Sparse)?SoftmaxCrossEntropyWithLogits", op::kTakesLogits | op::kPicksOneClass}};
  // On some CPUs TensorFlow swaps ops for oneDNN's: Softmax becomes _MklSoftmax.
  static const LazyRE2 kOneDnn = {"^_Mkl(Native)?"};
  RE2::Replace(&name, *kOneDnn, "");
  return kTable.Of(name);
}

OpTraits TensorFlowOp(const std::string& name) {
  static const OpTable kTable = {
      {"Const", op::kIsConstant},
      {"Variable(V2)?|VarHandleOp", op::kIsVariable},
      {"ReadVariableOp", op::kReadsVariable},
      {"(?i)(collective|nccl|horovod).*|.*allreduce.*|crossreplicasum", op::kIsCollective},
      {".*Apply.*", op::kUpdatesWeight},
      {".*Apply.*|Assign.*|ResourceScatter.*", op::kWritesState},
      {"Assign(VariableOp)?", op::kReplacesState},
      {".*Apply.*|AssignSub.*", op::kStepsWeight},
      {".*Retval", op::kReturnsResult},
      {"ReadVariableOp|Identity|_Recv|.*Switch|.*Enter", op::kForwardsInput},
      {".*Switch|_SwitchN", op::kBranches},
      {".*Enter", op::kEntersLoop},
      {"Merge", op::kClosesLoop},
      {"ShapeN?|Size|Rank", op::kReadsOnlyShape}};
  return kTable.Of(name) | TensorFlowArithmetic(name);
}

// The names of autograd's functions, where they differ from TensorFlow's, and the package's own.
OpTraits OutlineOp(const std::string& name) {
  static const OpTable kTable = {{"Input", op::kReadsData | op::kIsModelInput},
                                 {"Result", op::kReturnsResult},
                                 {"compiled code", op::kIsCompiled | op::kHidesInputs},
                                 {".*Loss", op::kIsLoss},
                                 {"a constant|ops without a gradient", op::kHidesInputs},
                                 {"Logsumexp|ScaledDotProduct.*Attention.*", op::kAbsorbsNegInf},
                                 {"Addmm|Bmm|Convolution|Mm", op::kOnlyOverflows}};
  return kTable.Of(name) | TensorFlowArithmetic(name);
}

// As `__torch_function__` names them, less underscores at either end and "special_" or "linalg_".
OpTraits PyTorchFunction(const std::string& name) {
  static const OpTable kTable = {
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
      {"div(ide)?|true_?div(ide)?|floor_?div(ide)?|f?mod|remainder", op::kDividesBySecond},
      {"mul(tiply)?|linear|matmul|b?mm|mv|dot|einsum|outer", op::kMultiplies},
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
       "det|div(ide)?|dot|einsum|exp(2|m1)?|(float_)?pow(er)?|linear|matmul|matrix_(exp|power)|"
       "mean|(mse|l1|poisson_nll)_loss|mul(tiply)?|mv|(vector_|matrix_)?norm|outer|prod|reciprocal|"
       "sinh|square|std|sub(tract)?|sum|true_?div(ide)?|var|"
       "to|half|float|bfloat16|type(_as)?|copy",
       op::kOnlyOverflows},
      {"(new_)?empty(_like|_strided)?", op::kLeavesMemoryAsItIs},
      {"load_state_dict", op::kLoadsState}};
  return kTable.Of(name);
}

// What the tracer does not need of TensorFlow's ops, and a cause's reason does.
OpTraits TensorFlowCause(const std::string& name) {
  static const OpTable kTable = {{"Pow", op::kIsPower | op::kOnlyOverflows},
                                 {"Acos|Asin|Atanh", op::kIsArcSine},
                                 {"Acosh", op::kIsAreaCosine},
                                 {"Xlogy", op::kIsLogOfSecond},
                                 {"Mul|MatMul|BatchMatMul(V2)?|Einsum", op::kMultiplies},
                                 {"Add(N|V2)?|Sub|Sum|Mean", op::kAdds},
                                 {"Sub|SquaredDifference", op::kSubtracts},
                                 {"Mean", op::kIsMean | op::kOnlyOverflows},
                                 {"Exp|Expm1", op::kIsExp}};
  return kTable.Of(name) | TensorFlowArithmetic(name);
}

// PyTorch's and Keras's losses and activations. Keras's get "_with_logits" for `from_logits`.
OpTraits LossOrActivation(const std::string& name) {
  static const OpTable kTable = {
      {"cross_entropy|.*_with_logits", op::kTakesLogits},
      {"binary_cross_entropy|.*_crossentropy", op::kTakesProbabilities},
      {"nll_loss", op::kTakesLogProbabilities},
      {"cross_entropy|nll_loss|.*categorical_crossentropy.*", op::kPicksOneClass},
      {"relu6?|softplus|(hard_?)?sigmoid|softmax|exp(onential)?|abs", op::kIsNeverNegative},
      {"(hard_?)?sigmoid|softmax|tanh|softsign", op::kIsWithinOne}};
  return kTable.Of(name);
}

}  // namespace

OpTraits TraitsOfOp(const std::string& name) {
  return PyTorchFunction(name) | TensorFlowCause(name) | LossOrActivation(name);
}

OpTraits TraitsOf(const Node& node, bool is_in_outline) {
  if (!is_in_outline) return TensorFlowOp(node.op);
  const OpTraits own = OutlineOp(node.op);
  if (node.through.empty()) return (own & op::kReadsData) != 0 ? own : own | op::kHidesInputs;
  OpTraits of_any = 0;
  OpTraits of_all = ~OpTraits{0};
  for (const std::string& name : node.through) {
    const OpTraits traits = OutlineOp(name);
    of_any |= traits;
    of_all &= traits;
  }
  // Any op of a chain may be at fault, so the chain has no domain.
  if (node.through.size() > 1) of_all &= op::kOnlyOverflows;
  return (own & (op::kIsModelInput | op::kIsLoss)) |
         (of_any & (op::kAbsorbsNegInf | op::kHidesInputs | op::kIsCompiled)) |
         (of_all & ~op::kIsLoss);
}

bool SeedsGradients(const std::string& tensor) {
  static const LazyRE2 kSeed = {R"((.*/)?gradients(_\d+)?/(Fill|grad_ys_0(/Const)?):0)"};
  return RE2::FullMatch(tensor, *kSeed);
}

std::string NodeInUsersProgram(std::string node) {
  RE2::Replace(&node, R"(/_\d+$)", "");
  RE2::Replace(&node, R"(^_arg_(.*)_\d+_\d+$)", R"(\1)");
  RE2::Replace(&node, R"(^(?:.*/)?gradients(?:_\d+)?/(.*?)_grad(?:_\d+)?/.*$)", R"(\1)");
  return node;
}

}  // namespace healthpill
