// A stand-in for the part of GE that an operator's host code sees. It records each OpDef.
#pragma once

#include <any>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tiling/platform/platform_ascendc.h"

namespace ge {
enum DataType : int { DT_UNDEFINED = 28 };
enum Format { FORMAT_ND = 2 };
enum graphStatus { GRAPH_SUCCESS, GRAPH_FAILED };
}  // namespace ge

namespace gert {

struct Shape {
    std::vector<int64_t> sizes;

    size_t GetDimNum() const { return sizes.size(); }
    int64_t GetDim(size_t axis) const { return sizes.at(axis); }
    void SetDimNum(size_t rank) { sizes.resize(rank); }
    void AppendDim(int64_t size) { sizes.push_back(size); }
};

struct StorageShape {
    Shape origin;
    const Shape& GetOriginShape() const { return origin; }
};

struct Tensor {
    ge::DataType type;
    StorageShape shape;
    ge::DataType GetDataType() const { return type; }
};

// Asking for an attribute as another type gives null.
struct RuntimeAttrs {
    std::vector<std::any> values;

    const int64_t* GetInt(size_t at) const { return std::any_cast<int64_t>(&values.at(at)); }
    const float* GetFloat(size_t at) const { return std::any_cast<float>(&values.at(at)); }
    const bool* GetBool(size_t at) const { return std::any_cast<bool>(&values.at(at)); }
    const char* GetStr(size_t at) const { return std::any_cast<const std::string&>(values.at(at)).c_str(); }
};

struct Node {
    std::vector<std::optional<Tensor>> inputs;
    std::vector<Tensor> outputs;
    RuntimeAttrs attributes;

    const RuntimeAttrs* GetAttrs() const { return &attributes; }
    const Tensor* GetRequiredInputDesc(size_t at) const { return inputs.at(at) ? &*inputs[at] : nullptr; }
    const Tensor* GetOptionalInputDesc(size_t at) const { return GetRequiredInputDesc(at); }
};

struct InferShapeContext : Node {
    const Shape* GetRequiredInputShape(size_t at) const { return inputs.at(at) ? &inputs[at]->shape.origin : nullptr; }
    const Shape* GetOptionalInputShape(size_t at) const { return GetRequiredInputShape(at); }
    Shape* GetOutputShape(size_t at) { return &outputs.at(at).shape.origin; }
};

struct InferDataTypeContext : Node {
    ge::DataType GetRequiredInputDataType(size_t at) const
    {
        return inputs.at(at) ? inputs[at]->type : ge::DT_UNDEFINED;
    }
    ge::DataType GetOptionalInputDataType(size_t at) const { return GetRequiredInputDataType(at); }
    void SetOutputDataType(size_t at, ge::DataType type) { outputs.at(at).type = type; }
};

struct TilingContext : Node {
    fe::PlatFormInfos* platform = nullptr;
    void* tilingData = nullptr;
    size_t workspace = 0;
    uint32_t blocks = 0, scheduleMode = 0;

    const StorageShape* GetRequiredInputShape(size_t at) const { return inputs.at(at) ? &inputs[at]->shape : nullptr; }
    const StorageShape* GetOptionalInputShape(size_t at) const { return GetRequiredInputShape(at); }
    const StorageShape* GetOutputShape(size_t at) const { return &outputs.at(at).shape; }
    const Tensor* GetOutputDesc(size_t at) const { return &outputs.at(at); }
    fe::PlatFormInfos* GetPlatformInfo() const { return platform; }
    size_t* GetWorkspaceSizes(size_t) { return &workspace; }
    void SetBlockDim(uint32_t count) { blocks = count; }
    void SetScheduleMode(uint32_t mode) { scheduleMode = mode; }
    template <typename T>
    T* GetTilingData()
    {
        return static_cast<T*>(tilingData);
    }
};

}  // namespace gert

namespace ops {

enum Option { OPTIONAL, REQUIRED };

struct OpParamDef {
    std::string name;
    Option need = REQUIRED;
    std::vector<ge::DataType> types;

    OpParamDef& ParamType(Option given) { return need = given, *this; }
    OpParamDef& DataType(std::vector<ge::DataType> given) { return types = given, *this; }
    OpParamDef& DataTypeForBinQuery(std::vector<ge::DataType>) { return *this; }
    OpParamDef& Format(std::vector<ge::Format>) { return *this; }
    OpParamDef& UnknownShapeFormat(std::vector<ge::Format>) { return *this; }
};

struct OpAttrDef {
    std::string name, kind, json;
    Option need = REQUIRED;

    OpAttrDef& AttrType(Option given) { return need = given, *this; }
    void Int(int64_t value = 0) { kind = "int", json = std::to_string(value); }
    void Float(float value) { kind = "float", json = std::to_string(value); }
    void Bool(bool value) { kind = "bool", json = value ? "true" : "false"; }
    void String(const std::string& value) { kind = "str", json = '"' + value + '"'; }
};

struct OpDef {
    std::deque<OpParamDef> inputs, outputs;
    std::deque<OpAttrDef> attributes;
    std::string soc;
    ge::graphStatus (*inferShape)(gert::InferShapeContext*);
    ge::graphStatus (*inferDataType)(gert::InferDataTypeContext*);
    ge::graphStatus (*tile)(gert::TilingContext*);

    explicit OpDef(const char*) {}
    OpParamDef& Input(const char* name) { return inputs.emplace_back(OpParamDef{name}); }
    OpParamDef& Output(const char* name) { return outputs.emplace_back(OpParamDef{name}); }
    OpAttrDef& Attr(const char* name) { return attributes.emplace_back(OpAttrDef{name}); }
    OpDef& SetInferShape(decltype(inferShape) function) { return inferShape = function, *this; }
    OpDef& SetInferDataType(decltype(inferDataType) function) { return inferDataType = function, *this; }
    OpDef& AICore() { return *this; }
    OpDef& SetTiling(decltype(tile) function) { return tile = function, *this; }
    void AddConfig(const char* name) { soc = name; }
};

inline std::map<std::string, OpDef> registry;

}  // namespace ops

#define OP_ADD(TYPE) const bool added##TYPE = registry.emplace(#TYPE, TYPE(#TYPE)).second
