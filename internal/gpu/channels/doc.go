// Package channels lets a program's own kernels communicate, through a queue of triggers that a proxy carries out.
package channels
