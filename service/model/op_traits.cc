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
      {"(Log)?Softmax", op::kIsSoftmax}};
  // On some CPUs TensorFlow swaps ops for oneDNN's: Softmax becomes _MklSoftmax.
  static const LazyRE2 kOneDnn = {"^_Mkl(Native)?"};
  RE2::Replace(&name, *kOneDnn, "");
  return kTable.Of(name) | TraitsOfTensorFlowLoss(name);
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
  static const OpTable kTable = {{"Logsumexp|ScaledDotProduct.*Attention.*", op::kAbsorbsNegInf},
                                 {"Addmm|Bmm|Convolution|Mm", op::kOnlyOverflows}};
  return TraitsOfOwnOp(name) | kTable.Of(name) | TensorFlowArithmetic(name);
}

}  // namespace

OpTraits TraitsOfOp(const std::string& name) {
  return TraitsOfFunction(name) | TensorFlowArithmetic(name);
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

bool HasOwnDerivative(const std::string& op) { return op != "Cast" && op != "a constant"; }

}  // namespace healthpill
