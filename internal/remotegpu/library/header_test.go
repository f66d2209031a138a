package library

import (
	"cmp"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

const includes = "#include <cublas_v2.h>\n#include <cublasLt.h>\n#include <cuda.h>\n#include <cudnn.h>\n"

func compile(t *testing.T, source string, options ...string) string {
	t.Helper()
	cc := exec.Command(testenv.Program(t, "cc"), append(append(testenv.NVIDIAHeaders(t), options...), "-xc", "-")...)
	cc.Stdin = strings.NewReader(source)
	out, err := cc.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return string(out)
}

// fits returns a condition in C that holds if p describes the parameter x, which is declared so.
func fits(p Param, declaration, x string) string {
	const integer, pointer, real = 1, 5, 8 // the classes of types; an enum is promoted
	class := func(c, size int) string {
		return fmt.Sprintf("__builtin_classify_type(%s) == %d && sizeof %[1]s == %[3]d", x, c, size)
	}
	is := func(x, name string) string {
		if name == blasHandle.Name && strings.Contains(declaration, "cublasLtHandle_t") {
			name = "cublasLtHandle_t"
		}
		return fmt.Sprintf("__builtin_types_compatible_p(typeof(%s), %s)", x, name)
	}
	untyped, constant := strings.Contains(declaration, "void"), strings.Contains(declaration, "const")
	switch {
	case p.Vary != nil:
		return fmt.Sprint(class(pointer, 8), " && ", b2i(untyped))
	case p.Kind == Int:
		return class(integer, 4)
	case p.Kind == Long:
		return class(integer, 8)
	case p.Kind == Double:
		return class(real, 8)
	case p.Kind == Float:
		return fmt.Sprintf("__builtin_types_compatible_p(typeof(%s), float)", x)
	case p.Kind == Handle, p.Kind == Object, p.Kind == Tensor:
		return is(x, p.Type.Name)
	case p.Kind == Created:
		return is("*"+x, p.Type.Name)
	case p.Kind == Stream:
		return is(x, "cudaStream_t")
	case p.Kind == In, p.Kind == Out:
		return fmt.Sprintf("sizeof *%s == %d && %d", x, p.Size, b2i(constant == (p.Kind == In)))
	}
	// NVIDIA calls all scalars, and nothing else, alpha, beta and paddingFill.
	named := regexp.MustCompile(`\b(alpha|beta|paddingFill)`).MatchString(declaration)
	return fmt.Sprint(class(pointer, 8), " && ", b2i(strings.ContainsAny(declaration, "*[") && named == (p.Kind == Scalar)))
}

func b2i(b bool) int {
	if b {
		return 1
	}
	return 0
}

func TestTablesAreThoseOfNVIDIAsHeaders(t *testing.T) {
	headers, source := compile(t, includes, "-E", "-P"), includes+"#include <stdbool.h>\n"
	check := func(condition, what string) { source += fmt.Sprintf("_Static_assert(%s, %q);\n", condition, what) }
	prototypes := map[string][]string{}
	for _, found := range regexp.MustCompile(`(\w+)\s+(cu\w+)\s*\(([^)]*)\)\s*;`).FindAllStringSubmatch(headers, -1) {
		prototypes[found[2]] = []string{found[0], found[1], found[3]} // all of it, the result and the parameters
	}
	for name, f := range byName {
		found := prototypes[name]
		if found == nil {
			t.Errorf("no header has %s", name)
			continue
		}
		declarations := strings.Split(found[2], ",")
		if found[2] == "void" {
			declarations = nil
		}
		if len(declarations) != len(f.Params) || (found[1] == "size_t") != (f.Role == Value) {
			t.Errorf("the table has %d parameters for %s", len(f.Params), found[0])
			continue
		}
		source += fmt.Sprintf("void check_%s(%s) {\n", name, found[2])
		for i, d := range declarations {
			x := regexp.MustCompile(`(\w+)(\[\])?\s*$`).FindStringSubmatch(d)[1]
			check(fits(f.Params[i], d, "(1 ? "+x+" : "+x+")"), name+": "+x) // in which an array is a pointer
			if p := f.Params[i]; p.Count != 0 && !f.Params[p.Count].IsNumber() || p.Filled != 0 && f.Params[p.Filled].Kind != Out {
				t.Errorf("%s: %s is counted by what is no number", name, x)
			}
		}
		source += "}\n"
	}

	for name, value := range map[string]int{
		"CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR": variantPack, "CUDNN_TYPE_HANDLE": typeHandle, "CUDNN_TYPE_VOID_PTR": typePointer,
		"CUDNN_TYPE_BACKEND_DESCRIPTOR": typeDescriptor, "CUDNN_TYPE_MOE_GROUPED_MATMUL_MODE": lastType,
		"CUBLASLT_MATMUL_DESC_EMULATION_DESCRIPTOR": matmulEmulation, "sizeof(cuDoubleComplex)": ScalarBytes,
		"CUBLAS_DEFAULT_MATH": 0, "CUBLAS_POINTER_MODE_HOST": 0,
	} {
		check(fmt.Sprint(name, " == ", value), name)
	}
	types := map[string]string{"BOOLEAN": "bool", "CHAR": "char", "INT64": "int64_t", "DOUBLE": "double", "FRACTION": "cudnnFraction_t"}
	for _, found := range regexp.MustCompile(`CUDNN_TYPE_(\w+)[^=,]*= (\d+)`).FindAllStringSubmatch(headers, -1) {
		args := make([]Arg, 3)
		fmt.Sscan(found[2], &args[2].Word)
		if p, err := backendValue(In)(args); err == nil && !p.List {
			check(fmt.Sprintf("sizeof(%s) == %d", cmp.Or(types[found[1]], "int"), p.Size), found[1])
		}
	}
	for _, found := range regexp.MustCompile(`CUBLASLT_MATMUL_DESC_(\w+) = (\d+)`).FindAllStringSubmatch(headers, -1) {
		args := []Arg{3: {Word: 8}}
		fmt.Sscan(found[2], &args[1].Word)
		if p, err := matmulAttribute(args); err == nil && p.List != strings.HasSuffix(found[1], "_POINTER") {
			t.Errorf("the attribute %s is taken for %+v", found[1], p)
		}
	}
	compile(t, source, "-fsyntax-only")
}
