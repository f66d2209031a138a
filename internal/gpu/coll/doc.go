// Package coll describes the calls on a GPU, and lowers the moves that package plan gives a collective to those of a
// team's kernels. It only computes addresses.
package coll
